"""One folder for each scheduler. `base.py` says what each must provide."""
