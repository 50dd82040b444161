"""Stores adapters as a release pickles them, with their inputs and their answers.

    PYTHONPATH=RELEASE:RELEASE/kernels python tests/stored/write_adapter.py tests/stored/adapter_VERSION.npz

RELEASE is a `git archive` of that release: 1d4cbfe for 0.1.0, and e11425f for 0.2.0.
"""

import pickle
import sys

import numpy as np
import torch

from audoformer import Adapter

COUNT, FITTED = 72, 48
TRUTH = np.arange(COUNT) % 4  # the heads know three of the four classes


def outputs(random, width, noise, error):
    centres = random.normal(size=(4, width))
    embeddings = centres[TRUTH] + noise * random.normal(size=(COUNT, width))
    logits = 3 * embeddings @ (centres + error * random.normal(size=(4, width))).T / width
    return embeddings.astype("f4"), logits[:, :3].astype("f4")


def main(file):
    random = np.random.default_rng(0)
    embeddings, logits = outputs(random, 10, 0.7, 1.0)
    guide = dict(zip(("guide_embeddings", "guide_logits"), outputs(random, 8, 0.4, 0.2), strict=True))
    truth = np.where(TRUTH < 3, TRUTH, -1)
    seen = embeddings[:FITTED], logits[:FITTED]
    evidence = {name: part[:FITTED] for name, part in guide.items()}
    evidence["labels"] = np.where(np.arange(FITTED) < 8, truth[:FITTED], -1)
    pending = Adapter()
    for rows in (slice(24), slice(24, FITTED)):
        pending.partial_fit(embeddings[rows], logits[rows])
    adapters = {
        "plain": Adapter(seed=3).fit(*map(torch.tensor, seen)),
        "evidence": Adapter([1, 1, 1], unknown=True).fit(*seen, **evidence),
        "pending": pending,
        "unfitted": Adapter("equal", neighbours=4),
    }

    stored = {"embeddings": embeddings, "logits": logits, "truth": truth, **guide}
    for name, adapter in adapters.items():
        stored[f"{name}.pickle"] = np.frombuffer(pickle.dumps(adapter), np.uint8)
    for name in ("plain", "evidence"):
        adapter = adapters[name]
        stored[f"{name}.predict"] = adapter.predict(embeddings, logits)
        stored[f"{name}.predict_proba"] = adapter.predict_proba(embeddings, logits)
        stored[f"{name}.verdict"] = np.array(adapter.health_["verdict"])
        for result in ("labels_", "probabilities_", "unknown_scores_"):
            stored[f"{name}.{result}"] = np.asarray(getattr(adapter, result))
    if hasattr(Adapter, "suggest"):  # since 0.2.0
        stored["evidence.with_guide"] = adapters["evidence"].predict_proba(embeddings, logits, **guide)
        stored["evidence.suggest"] = adapters["evidence"].suggest(5)
    np.savez_compressed(file, **stored)


if __name__ == "__main__":
    main(sys.argv[1])
