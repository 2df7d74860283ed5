"""`python -m torchest`, which is also what `torchrun -m torchest` runs."""

from torchest.cli.main import main

if __name__ == "__main__":
    main(prog_name="torchest")
