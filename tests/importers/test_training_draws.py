"""Each parameter has the distribution that torchvision or timm gives it."""

import random
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from clflow import Pipeline
from tests.support.transforms import make, names

pytestmark = pytest.mark.heavy
# The chance that a right parameter fails, were the seeds not fixed.
ALARM = 1e-5
HEIGHT, WIDTH = 23, 37


def made_params(transform, picture):
    return transform.make_params([picture])


def erased_box(transform, picture):
    """From the hole that it leaves."""
    hole = transform(names()["torch"].ones(1, HEIGHT, WIDTH))[0].numpy() != 1
    rows, columns = hole.any(axis=1), hole.any(axis=0)
    return {"i": [rows.argmax()], "j": [columns.argmax()], "h": [rows.sum()], "w": [columns.sum()]}


def was_applied(transform, picture):
    return {"applied": transform(picture) is not picture}


def chosen_index(transform, picture):
    return {"index": transform(picture).height - 1}


def torchvision_layers(transform, picture):
    calls, ops = [], list(names()["v2"].RandAugment._AUGMENTATION_SPACE)

    def note(picture, name, magnitude, **_):
        calls.append((ops.index(name), magnitude))
        return picture

    transform._apply_image_or_video_transform = note
    module = names()["v1"].autoaugment
    with mock.patch.object(module, "_apply_op", note):
        transform(picture)
    return dict(zip(["op", "magnitude"], zip(*calls)))


def timm_layers(transform, picture):
    """The first op that is applied, if any."""
    calls, ops = [], getattr(transform, "ops", None) or [op for ops in transform.policy for op in ops]
    for at, op in enumerate(ops):
        op.aug_fn = lambda picture, magnitude=0, at=at, **_: calls.append((at, magnitude)) or picture
    transform(picture)
    return {"count": len(calls), **dict(zip(["op", "magnitude"], calls[0] if calls else (-1, 0)))}


def timm_crop(transform, picture):
    return dict(
        zip(["top", "left", "height", "width"], transform.get_params(picture, transform.scale, transform.ratio))
    )


def timm_size(transform, picture):
    return {"size": transform(picture).size[::-1]}


def timm_place(transform, picture):
    return dict(zip(["top", "left"], transform.get_params(picture, transform.size)))


def first_applied(drawn):
    applied = drawn["applied"]
    first = np.arange(len(applied)), applied.argmax(axis=1)
    op, magnitude = np.where(applied.any(axis=1), [drawn["op"][first], drawn["magnitude"][first]], [[-1], [0]])
    return drawn | {"count": applied.sum(axis=1), "op": op, "magnitude": magnitude}


def unpadded(drawn):
    return {"top": drawn["top"] - drawn["padding"][:, 1], "left": drawn["left"] - drawn["padding"][:, 0]}


OURS = {timm_layers: first_applied, timm_place: unpadded}
_POLICY = "timm_recipe(auto_augment='{}').transforms[2]"
# A transform, a number in it and another to put there, and how to see what its library draws.
CASES = [
    ("v2.RandomResizedCrop(2, ({}, 1.0))", 0.08, 0.2, made_params),
    ("v2.RandomResizedCrop(2, (0.7, 1.0), (0.5, {}))", 1.3, 1.6, made_params),
    ("v2.RandomCrop((30, 9), {}, True)", 1, 3, made_params),
    ("v2.RandomHorizontalFlip({})", 0.5, 0.4, was_applied),
    ("v1.RandomGrayscale({})", 0.2, 0.3, was_applied),
    ("v2.ColorJitter(0.4, 0.3, 0.2, {})", 0.1, 0.13, made_params),
    ("v2.GaussianBlur(3, (0.1, {}))", 2.0, 2.3, made_params),
    ("v2.RandomRotation({})", 30, 40, made_params),
    ("v2.RandomAffine(10, (0.1, {}), (0.8, 1.3), (-5, 9, 1, 2))", 0.3, 0.4, made_params),
    ("v2.RandomErasing(0.8, (0.02, {}))", 0.33, 0.5, erased_box),
    ("v1.RandomChoice([v1.CenterCrop(1), v1.CenterCrop(2), v1.CenterCrop(3)], [1, 2, {}])", 3, 5, chosen_index),
    ("v2.RandomApply([v2.CenterCrop(2)], {})", 0.8, 0.7, lambda own, picture: {"index": own(picture) is not picture}),
    ("v1.RandAugment(2, {})", 9, 10, torchvision_layers),
    ("v2.RandAugment(2, {})", 20, 21, torchvision_layers),
    ("v1.TrivialAugmentWide({})", 31, 4, torchvision_layers),
    ("v2.TrivialAugmentWide({})", 31, 4, torchvision_layers),
    ("timm.RandomResizedCropAndInterpolation(2, ({}, 1.0))", 0.08, 0.2, timm_crop),
    ("timm.ResizeKeepRatio(20, 0.3, 'nearest', 0.5, (0.5, {}), True, 0.4, (0.5, 2))", 1.0, 1.4, timm_size),
    ("timm.RandomCropOrPad((30, {}))", 20, 25, timm_place),
    ("timm_recipe(re_prob={}).transforms[-1]", 0.6, 0.7, erased_box),
    (_POLICY.format("rand-m{}-mstd0.5-inc1"), 9, 8, timm_layers),
    (_POLICY.format("rand-m{}-n3-mstd101-mmax15-p0.7"), 15, 7, timm_layers),
    (_POLICY.format("rand-m{}-mstd2-t3aw"), 7, 4, timm_layers),
    (_POLICY.format("original-mstd{}"), 0.5, 4, timm_layers),
    (_POLICY.format("augmix-m5-w{}"), 2, 3, timm_layers),
]


def our_draws(engine, transform, count, sample):
    imported = Pipeline.from_torchvision(transform, "torchvision" if sample is erased_box else "pil")
    picture = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    runs = [engine.run_sync(imported, [picture] * 2000, join=False, seed=seed) for seed in range(count // 2000)]
    parts = [[*result.draws.values()][-1] for result in runs]
    drawn = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return OURS.get(sample, dict)(drawn)


def their_draws(transform, count, sample):
    for seed in (random.seed, np.random.seed, names()["torch"].manual_seed):
        seed(0)
    picture = Image.new("RGB", (WIDTH, HEIGHT))
    rows = [sample(transform, picture) for _ in range(count)]
    return {name: np.array([row[name] for row in rows]) for name in rows[0] if not name.startswith("needs_")}


def least_p_value(ours, theirs):
    """Of Kolmogorov and Smirnov's test on each parameter, on each op's own magnitudes, and on each pair's product."""
    from scipy.stats import ks_2samp

    def samples(drawn):
        own = {name: np.float64(drawn[name]).reshape(len(drawn[name]), -1) for name in theirs if name in ours}
        # v2 gives one sigma twice.
        columns = [column for name, rows in own.items() for column in rows.T[: 1 if name == "sigma" else None]]
        yield from columns
        yield from (a * b for at, a in enumerate(columns) for b in columns[:at])
        for op in np.unique(theirs.get("op", [])):
            yield own["magnitude"][own["op"] == op]

    pairs = [(a, b) for a, b in zip(samples(ours), samples(theirs), strict=True) if len(a) > 1 < len(b)]
    return min(ks_2samp(a, b, method="asymp").pvalue for a, b in pairs) * len(pairs)


@pytest.mark.parametrize(
    ("text", "number", "other", "sample", "count"),
    [
        *(pytest.param(*case, 4000, id=f"{case[0]}-few") for case in CASES[::4]),
        *(pytest.param(*case, 100_000, id=case[0], marks=pytest.mark.exhaustive) for case in CASES),
    ],
)
def test_the_distributions_are_the_librarys(engine, text, number, other, sample, count):
    ours, changed = (our_draws(engine, make(text.format(each)), count, sample) for each in (number, other))
    theirs = their_draws(make(text.format(number)), count, sample)
    assert least_p_value(ours, theirs) > ALARM
    assert least_p_value(changed, theirs) < ALARM


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("policy", ["TrivialAugmentWide(31)", "TrivialAugmentWide(13)", "RandAugment(2, 17)"])
def test_the_magnitudes_are_torchvisions_to_the_bit(engine, version, policy):
    transform = make(f"{version}.{policy}")
    drawn, bins = our_draws(engine, transform, 10_000, None), transform.num_magnitude_bins
    if version == "v2":
        space = [own(bins, HEIGHT, WIDTH) for own, _ in transform._AUGMENTATION_SPACE.values()]
    else:
        size = [(HEIGHT, WIDTH)] * ("Rand" in policy)
        space = [own if own.ndim else None for own, _ in transform._augmentation_space(bins, *size).values()]
    for op, magnitudes in enumerate(space):
        expected = [0] if magnitudes is None else (magnitudes[17:18] if "Rand" in policy else magnitudes).tolist()
        assert set(abs(drawn["magnitude"][drawn["op"] == op])) == set(expected), op


@pytest.mark.parametrize("alpha", [0.2, 1, 3])
def test_the_weights_of_aug_mix(engine, alpha):
    ours = our_draws(engine, make(_POLICY.format(f"augmix-a{alpha}")), 4000, None)
    rng = np.random.default_rng(0)
    for scale, alike in ((1, True), (2, False)):
        theirs = {"mixing_weights": rng.dirichlet([alpha * scale] * 3, 4000), "m": rng.beta(*[alpha * scale] * 2, 4000)}
        assert (least_p_value(ours, theirs) > ALARM) == alike
