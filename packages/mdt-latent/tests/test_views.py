import torch

from mdt_latent.data.views import MOST_VIEWS, varied, view


def test_each_view_has_its_own_labels():
    torch.manual_seed(0)
    ramps = torch.meshgrid(torch.arange(0, 200, 10), torch.arange(0, 240, 8), indexing="ij")
    images = torch.stack(ramps).byte().expand(200, -1, -1, -1)
    views = torch.stack([view(images, number) for number in range(1, MOST_VIEWS)], dim=1)
    drawn, labels = varied(images, views, shifts=False)
    down = drawn[:, 0, -1, 0].float() - drawn[:, 0, 0, 0]
    across = drawn[:, 1, 0, -1].float() - drawn[:, 1, 0, 0]
    is_zoomed = (down.abs() < 0.85 * 190) & (across.abs() < 0.85 * 232)
    assert torch.equal(labels[:, :3].bool(), torch.stack([across < 0, down < 0, is_zoomed], dim=1))
    assert len(labels.unique(dim=0)) == MOST_VIEWS and not labels[:, 3:].any()
    assert (drawn[~labels.any(1)] == images[0]).all()


def test_latents_are_shifted_by_the_whole_cells_that_their_labels_say():
    torch.manual_seed(0)
    latents = torch.randn(64, 4, 14, 18)
    moved, labels = varied(latents, None, shifts=True)
    shifts = (labels[:, -2:] * torch.tensor([14, 18]) / 8).round().long()
    assert len(shifts.unique(dim=0)) > 30 and not labels[:, :-2].any()
    for one, result, (down, across) in zip(latents, moved, shifts.tolist(), strict=True):
        one = torch.cat([one.flip(1), one, one.flip(1)], dim=1)[:, 14 + down : 28 + down]
        one = torch.cat([one.flip(2), one, one.flip(2)], dim=2)[:, :, 18 + across : 36 + across]
        assert torch.equal(result, one)
