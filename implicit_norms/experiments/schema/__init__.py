"""What a config may say, and the one-line errors for what it may not.

A config is checked in three rounds, each of which may assume that the one before it passed:

  keys         one value, and one table: the types, and `Keys`, the base of every table.
  config       the tables of one case, gathered into a `Config`. `search` reads its trials.
  consistency  the tables against each other, such as a metric against the data that it needs.

The tables that describe something to build, such as [data] and [[optimizers]], are declared in
`building/`, beside the code that builds it. So `keys` imports nothing of this package, `building/`
imports `keys`, and `config` imports both.
"""
