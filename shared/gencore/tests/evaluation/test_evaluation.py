import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import linalg
from scipy.spatial.distance import cdist
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from gencore.data import ImageTransform, scan
from gencore.demo import Scenes
from gencore.errors import UserError
from gencore.evaluation import (
    ImageScorer,
    Means,
    features,
    frechet_distance,
    load_features,
    statistics,
)
from gencore.processes.world import World


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pictures(count, seed=1):
    scenes = Scenes(16, count=count, seed=seed)
    return torch.from_numpy(np.stack([sample.image() for sample in scenes])).permute(0, 3, 1, 2)


def scorer(reference=None, name="demo", **settings):
    return ImageScorer(name, reference or Scenes(16, count=200), World(), image_size=16, **settings)


def moments(rows):
    return rows.mean(0), rows.T.cov()


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_frechet_distance_matches_the_original():
    case = np.load(Path(__file__).parent / "frechet.npz")
    arguments = [torch.from_numpy(case[name]) for name in ("mu", "sigma", "mu_ref", "sigma_ref")]
    assert frechet_distance(*arguments) == pytest.approx(float(case["distance"]), rel=1e-6)


def test_frechet_distance_with_singular_covariances():
    mu, sigma = moments(torch.randn(5, 64).double())
    assert frechet_distance(mu, sigma, mu, sigma) == pytest.approx(0, abs=1e-10)
    # Scaling a set by 3 moves it by (3 - 1)² tr Σ, and shifting it by the shift's squared length.
    assert frechet_distance(mu, sigma, mu + 1, 9 * sigma) == pytest.approx(64 + 4 * sigma.trace())
    assert frechet_distance(mu, 0 * sigma, mu, sigma) == pytest.approx(sigma.trace())


def test_scores_agree_with_scipy_on_the_same_features():
    samples = (pictures(200) / 255 + 0.01 * torch.randn(200, 3, 16, 16)).clamp(0, 1)
    scores = scorer(batch_size=32).score(samples.split(70))
    x, y = (load_features("demo")(images).double() for images in (samples, pictures(200, seed=0)))
    (mu, sigma), (mu_ref, sigma_ref) = moments(x), moments(y)
    root = linalg.sqrtm((sigma @ sigma_ref).numpy()).real
    distance = (mu - mu_ref).square().sum() + (sigma + sigma_ref).trace() - 2 * root.trace()

    def kernel(a, b):
        values = (a @ b.T / a.shape[1] + 1) ** 3
        return values[~torch.eye(200, dtype=bool)].mean() if a is b else values.mean()

    def covered(points, centres):
        radii = np.sort(cdist(centres, centres), axis=1)[:, 3]
        return (cdist(points, centres) <= radii).any(1).mean()

    expected = {
        "fd_demo": float(distance),
        "kid_demo": float(kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)),
        "precision_demo": covered(x, y),
        "recall_demo": covered(y, x),
    }
    assert scores == pytest.approx(expected | {"sample_count": 200, "reference_count": 200}, 1e-4)


def test_real_images_rank_ahead_of_blur_and_noise():
    judge, real = scorer(Scenes(16, count=648)), pictures(648) / 255
    blurred = F.avg_pool2d(real, 3, 1, 1, count_include_pad=False)
    good, blur, noise = (judge.score([images]) for images in (real, blurred, torch.rand_like(real)))
    for name in ("fd_demo", "kid_demo"):
        assert good[name] < blur[name] < noise[name]
    assert good["precision_demo"] > 0.9 > 0.1 > noise["precision_demo"]
    collapsed = judge.score([real[:1].expand(100, -1, -1, -1)])
    assert collapsed["precision_demo"] == 1 and collapsed["recall_demo"] < 0.05
    assert judge.score([real]) == good


def test_kept_rows_are_bounded_and_drawn_from_the_whole_set(monkeypatch):
    monkeypatch.setattr(statistics, "KEPT_ROWS", 100)
    rows = torch.arange(2000.0)[:, None] + torch.randn(2000, 3)
    summary = statistics.summarise(rows.split(64), 3, World(), "rows")
    torch.testing.assert_close((summary.mu, summary.sigma), moments(rows.double()))
    assert len(summary.rows) == 100 and 800 < summary.rows.mean() < 1200


def test_awkward_batches(capsys):
    judge, grey = scorer(), pictures(20)[:, :1]
    assert judge.score([grey[:0], grey / 255]) == judge.score([grey.expand(-1, 3, -1, -1)])
    assert "precision_demo" not in judge.score([grey[:3]])
    assert np.isfinite(judge.score([grey * torch.nan])["fd_demo"])
    assert "20 samples have NaN" in capsys.readouterr().err
    with pytest.raises(UserError, match="at least 2 samples"):
        judge.score([])
    with pytest.raises(UserError, match="16 px"):
        judge.score([torch.zeros(4, 3, 32, 32)])


class CountedScenes(Scenes):
    def __getitem__(self, index):
        self.asked.append(index)
        return super().__getitem__(index)


def test_the_reference_is_cached_and_checked(tmp_path, monkeypatch):
    def build(seed=0, reference_count=50, **settings):
        source = CountedScenes(16, count=200, seed=seed)
        source.asked = []
        judge = scorer(source, cache_dir=tmp_path, reference_count=reference_count, **settings)
        return judge.score([pictures(20)]), source.asked

    state = torch.get_rng_state()
    scores, read = build()
    assert torch.equal(state, torch.get_rng_state())
    assert scores["reference_count"] == len(set(read)) == 50 and max(read) > 150
    assert build() == (scores, [])
    (path,) = tmp_path.iterdir()
    assert scorer(str(path)).score([pictures(20)]) == {
        name: scores[name] for name in ("fd_demo", "sample_count")
    }
    path.write_bytes(path.read_bytes()[:500])
    assert build() == (scores, read)
    assert build(seed=1)[1] and build(reference_count=60)[1] and build(feature_size=16)[1]
    original = features.Features.__call__
    monkeypatch.setattr(features.Features, "__call__", lambda *a: 2 * original(*a))
    assert build()[1] == read


def test_another_transform_has_its_own_cached_reference(tmp_path):
    source = Scenes(48, count=40)
    for resample in ("bicubic", "nearest"):
        scorer(source, cache_dir=tmp_path, transform=ImageTransform(32, resample=resample))
    first, second = (np.load(path)["mu"] for path in tmp_path.iterdir())
    assert not np.allclose(first, second)


def test_npz_files_are_read_without_pickle(tmp_path):
    path, planted = tmp_path / "statistics.npz", np.array([Planted(tmp_path / "ran")])
    width = load_features("demo").width
    np.savez(path, mu=np.zeros(width, np.float32), sigma=np.eye(width), arr_0=planted)
    assert scorer(path).score([pictures(10)])["fd_demo"] > 0
    for arrays, message in [
        ({"mu": planted, "sigma": np.eye(width)}, "numeric arrays"),
        ({"mu": np.zeros(width)}, "sigma"),
        ({"mu": np.zeros(8), "sigma": np.eye(8)}, f"{width} wide"),
        ({"mu": np.full(width, np.nan), "sigma": np.eye(width)}, "not finite"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(UserError, match=message):
            scorer(path)
    with pytest.raises(UserError, match="absent"):
        scorer(tmp_path / "absent.npz")
    assert not (tmp_path / "ran").exists()


RANK = """
import json, sys
import numpy as np, torch, torch.distributed as dist
from gencore.demo import Scenes
from gencore.evaluation import ImageScorer
from gencore.processes.world import World

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
world = World(rank, 2, control=dist.group.WORLD)
images = torch.from_numpy(np.load(f"{folder}/images.npy"))
results = []
for shares in (images.split([15, 25]), (images, images[:0])):  # the second meets the cache
    scorer = ImageScorer("demo", Scenes(16, count=40), world, image_size=16, cache_dir=folder)
    results.append(scorer.score([shares[rank]]))
print(json.dumps(results))
dist.destroy_process_group()
"""


def test_two_ranks_with_uneven_shares_agree_with_one(tmp_path):
    np.save(tmp_path / "images.npy", pictures(40))
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, rank, tmp_path],
            stdout=subprocess.PIPE,
            env=os.environ | loopback,
        )
        for rank in "01"
    ]
    try:
        outputs = [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    expected = pytest.approx(scorer(Scenes(16, count=40)).score([pictures(40)]), rel=1e-4)
    assert outputs == [[expected] * 2] * 2


def test_inception_from_a_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, tmp_path / "empty.pth")
        network = FeatureExtractorInceptionV3("random", ["2048"], tmp_path / "empty.pth")
    for weight in network.parameters():
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    name, images = f"inception:{tmp_path}/weights.pth", pictures(2)
    torch.testing.assert_close(load_features(name)(images / 255), network(images)[0])
    assert scorer(Scenes(16, count=2), name).score([images])["fid_inception"] > 0
    part = scorer(Scenes(16, count=3), name, reference_count=2).score([images])
    assert "fd_inception" in part and "fid_inception" not in part

    torch.save(Planted(tmp_path / "ran"), tmp_path / "code.pth")
    for file, message in [
        ("code.pth", "never run"),
        ("empty.pth", "state_dict"),
        ("no", "No such"),
    ]:
        with pytest.raises(UserError, match=message):
            load_features(f"inception:{tmp_path / file}")
    assert not (tmp_path / "ran").exists()


def test_inception_that_cannot_be_downloaded(monkeypatch):
    def offline(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", offline)
    with pytest.raises(UserError, match=r"no route.*inception:PATH.*dinov2"):
        load_features("inception")
    with pytest.raises(UserError, match="299"):
        load_features("inception", size=64)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("facebook/dinov2-small", "dinov2"),
        ("facebook/dinov2-large", "dinov2_large"),
        ("open_clip:ViT-B-32/openai", "vit_b_32"),
        ("open_clip:local-dir:/models/My CLIP/", "my_clip"),
    ],
)
def test_labels(name, label):
    assert features._label(name) == label


def test_means_weigh_each_sample_alike():
    means = Means()
    means.add(3, each=torch.tensor([1.0, 2, 3]), mean=torch.tensor(4.0))
    means.add(1, each=torch.tensor([10.0]), mean=torch.tensor(8.0))
    assert means.total(World()) == {"each": 4, "mean": 5, "sample_count": 4}
    with pytest.raises(UserError, match="None of the samples"):
        Means().total(World())


def test_statistics_stored_by_the_first_release_are_still_used(tmp_path, capsys):
    cache = shutil.copytree(Path(__file__).parent / "stored-0.1.0", tmp_path / "cache")
    scenes = scan(Scenes(16, count=12, seed=1), ImageTransform(16), World(), batch_size=12)
    samples = [batch["image"] for batch in scenes]
    for reference in (Scenes(16, count=12), *cache.iterdir()):
        judge = ImageScorer("demo", reference, World(), image_size=16, cache_dir=cache)
        assert judge.score(samples)["fd_demo"] == pytest.approx(12.817, rel=1e-3)
    assert "Computing" not in capsys.readouterr().err


def test_features_are_computed_without_tf32():
    backends = matmul, _ = torch.backends.cuda.matmul, torch.backends.cudnn
    spy = replace(load_features("demo"), network=lambda _: [one.allow_tf32 for one in backends])
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        assert spy(pictures(1)) == [False, False] and matmul.allow_tf32
    finally:
        matmul.allow_tf32 = before
