# For inference: average this bundle with others, and write their spread. Name them with `--other_runs '["RUN2","RUN3"]'`.
other_runs: null
