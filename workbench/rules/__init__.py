"""One file for each rule: its kinds of finding, its test, its words and its remedy.

Nothing imports a rule by name. Each class of `Evidence` imports every module of its folder.
"""
