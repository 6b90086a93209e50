"""Statements about a result, and their verdicts.

A claim is a sentence from a paper, with a check that the result can pass or fail:

  values = { adam = 'test_loss("adam")', sgd = 'test_loss("sgd")' }
  check = "median(adam) > median(sgd)"

`expressions` evaluates such text on the result, and `verdicts` decides how sure the outcome is. No
verdict is written by hand, so a report cannot drift from the numbers that it shows.
"""
