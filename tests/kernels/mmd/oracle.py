"""The formulas as they are printed, in the inputs' dtype. Shares no code with the package."""

import torch


def by_differences(a, b):
    return torch.cat([(part[:, None] - b[None]).square().sum(2) for part in a.split(32)])


def by_products(a, b):
    centre = b.detach().mean(0)
    a, b = a - centre, b - centre
    return a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T


class Oracle:
    def __init__(self, squared_distances=by_differences):
        self.squared_distances = squared_distances

    def mk_mmd(self, x, y, bandwidths=None, weights=None, unbiased=False):
        bandwidths = bandwidths or self._default_bandwidths(x, y)
        xx, yy, xy = (self._kernel(a, b, bandwidths, weights) for a, b in ((x, x), (y, y), (x, y)))
        if unbiased:
            xx, yy = (values[~torch.eye(len(values), dtype=torch.bool)] for values in (xx, yy))
        return xx.mean() + yy.mean() - 2 * xy.mean()

    def cmk_mmd(self, x, x_labels, y, y_labels, bandwidths=None, weights=None):
        if x_labels.ndim == 2 or y_labels.ndim == 2:
            return self._lmmd(x, x_labels, y, y_labels, bandwidths, weights)
        bandwidths = bandwidths or self._default_bandwidths(x[x_labels >= 0], y[y_labels >= 0])
        shared = sorted(label for label in set(x_labels.tolist()) & set(y_labels.tolist()) if label >= 0)
        losses = [self.mk_mmd(x[x_labels == c], y[y_labels == c], bandwidths, weights) for c in shared]
        return torch.stack(losses).mean()

    def _lmmd(self, x, x_labels, y, y_labels, bandwidths, weights):
        classes = (x_labels if x_labels.ndim == 2 else y_labels).shape[1]

        def labelled(rows, labels):
            if labels.ndim == 2:
                return rows, labels.to(rows.dtype)
            return rows[labels >= 0], torch.eye(classes, dtype=rows.dtype)[labels[labels >= 0]]

        (x, p), (y, q) = labelled(x, x_labels), labelled(y, y_labels)
        bandwidths = bandwidths or self._default_bandwidths(x, y)
        xx, yy, xy = (self._kernel(a, b, bandwidths, weights) for a, b in ((x, x), (y, y), (x, y)))
        losses = []
        for label in sorted(set(p.argmax(1).tolist()) & set(q.argmax(1).tolist())):
            u, v = p[:, label] / p[:, label].sum(), q[:, label] / q[:, label].sum()
            losses.append(u @ xx @ u + v @ yy @ v - 2 * u @ xy @ v)
        return torch.stack(losses).mean()

    def _default_bandwidths(self, x, y):
        rows = torch.cat([x, y]).detach()
        mean = self.squared_distances(rows, rows).mean() * (len(rows) / (len(rows) - 1))
        return [mean * 2.0**octave for octave in range(-2, 3)]

    def _kernel(self, a, b, bandwidths, weights):
        distances = self.squared_distances(a, b)
        weights = weights or [1 / len(bandwidths)] * len(bandwidths)
        return sum(w * torch.exp(-distances / width) for w, width in zip(weights, bandwidths, strict=True))
