"""Which norm a trained network chose.

A network's best weights cannot be solved for, but its linearisation at the trained weights θ can.
So `network_profile` asks: among the weights u that do as well as θ to first order, how short is the
shortest? Its length over θ's is the norm's share. That is 1 if θ is stationary for the norm.

`constraints` says what "as well" means for this model, as linear conditions on u. `bounds` brackets
the least length under any such conditions. `profile` checks the call and runs the two for each
norm, and `report` holds the result.
"""
