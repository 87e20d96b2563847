"""Reading the pickles in Stable-Baselines3's files as data, with no code from them run and none of theirs installed.

`parse` turns a pickle into a record of the calls that it asks for, and makes none. `values` gives meaning to the calls
that it knows. `models` and `archives` present the result as the archive that canter would have written.
"""
