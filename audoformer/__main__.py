"""`python -m audoformer`, which is how `torchrun -m` starts the command."""

from audoformer.cli import main

if __name__ == "__main__":
    main()
