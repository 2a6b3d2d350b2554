"""Turns a recipe's name, a config file and flags into the settings of a run, and those into a Trainer."""
