"""`Run`, the way in for a loop of the user's own.

`loops` follows the user's loops and knows the place in them, `session` does the core's work at each place, `state`
and `entries` say what is saved, and `passes` reads the loaders.
"""
