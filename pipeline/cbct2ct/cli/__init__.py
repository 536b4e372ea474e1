"""The command line: parse, call one workflow, print. Heavy imports stay inside the commands."""
