"""`python -m tests.simulated_card [--no-triton] ARGUMENTS` runs `audoformer-train` on the simulated card."""

import os
import sys

from audoformer.cli import main
from tests.simulated_card import simulated_card

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    arguments = [word for word in sys.argv[1:] if word != "--no-triton"]
    print("On a simulated card, which checks placement only. The CPU does the work.", file=sys.stderr)
    with simulated_card(triton="--no-triton" not in sys.argv):
        main(arguments)
