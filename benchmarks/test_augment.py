"""`crop_flip_normalise`: a batch of 64 crops of 224 pixels from decoded images of 256."""

import torch

from audoformer_kernels.augment import crop_flip_normalise, resolve_backend

BATCH, STORED, SIZE = 64, 256, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CASE = f"`crop_flip_normalise`, {BATCH} crops of {SIZE} pixels"


def random_crops(device):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (512, STORED, STORED, 3), generator=generator, dtype=torch.uint8)
    indices = torch.randint(len(images), (BATCH,), generator=generator)
    corners = torch.randint(STORED - SIZE + 1, (BATCH, 2), generator=generator)
    flips = torch.rand(BATCH, generator=generator) < 0.5
    return [tensor.to(device) for tensor in (images, indices, corners, flips)]


def test_against_a_loop_over_images(compare, device):
    images, *choices = random_crops(device)
    listed = list(zip(*(choice.tolist() for choice in choices), strict=True))
    mean, std = (255 * torch.tensor(values, device=device)[:, None, None] for values in (MEAN, STD))

    def loop():
        crops = []
        for index, (top, left), flip in listed:
            crop = images[index, top : top + SIZE, left : left + SIZE].permute(2, 0, 1).contiguous()
            crops.append(crop.flip(2) if flip else crop)
        return torch.stack(crops).float().sub_(mean).div_(std)

    def ours():
        return crop_flip_normalise(images, *choices, SIZE, MEAN, STD)

    torch.testing.assert_close(ours(), loop())
    assert resolve_backend(device) != "reference", "the fused kernel does not run here"
    note = f"the {resolve_backend(device)} back end"
    compare(ours, loop, device=device, table="ops", case=CASE, baseline="a loop over images", note=note)
