"""See, choose and predict the norm that an optimizer minimises."""
