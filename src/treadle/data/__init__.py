"""Reads data sets and turns their rows into prompts.

`sources` finds the files, and has each read by `objects`, `tables` or Arrow. `rows` keeps what they hold.
`layouts` finds the messages and the answer in a row, and `prompts` makes a set of them.
"""
