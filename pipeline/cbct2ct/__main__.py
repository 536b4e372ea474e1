"""`python -m cbct2ct`, which is also the form that `torchrun -m cbct2ct` needs."""

from cbct2ct.cli.app import main

if __name__ == "__main__":
    main()
