"""Routes: exact ways to what the plain loop would compute, most of them far cheaper.

Each shortcut has a file, and answers three questions (`base.Route`): what stands in its way, what
it would cost, and what to run in place of the request. That `Plan` is a smaller problem, with a
`View` that leads back to the user's. `choice` takes the first route that applies and saves time.

Some conditions only the data can confirm, inside the compiled program. A plan then holds a
`refusal`, and `Attempt.after` says what to try next. `train` and `sweep` share all of this.
"""
