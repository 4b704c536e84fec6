"""`hf:` vision-language models against PyTorch: the image is an anchor, and the text grows."""

import numpy as np
import onnx
import pytest

import ortkv

torch = pytest.importorskip("torch")
families = pytest.importorskip("vision_languages")
pytestmark = pytest.mark.slow

BOTH_WAYS = {"gemma3": "#", "paligemma": "."}  # the tokens whose type is 1


class Case:
    def __init__(self, family, folder):
        self.family, self.model = family, families.build(family)
        self.model.save_pretrained(folder)
        self.bundle = ortkv.optimize(f"hf:{folder}")
        self.session = ortkv.Session(self.bundle, threads=1)

    def feeds(self, *entries, images=None):
        """`#` is an image's token, `_` padding, and any other sign text."""
        rng, signs = np.random.default_rng(0), np.array([list(entry) for entry in entries])
        counts = (signs == "#").sum(1) // families.TOKENS
        pixels = rng.normal(size=(images or counts.sum(), 3, families.SIDE, families.SIDE))
        if self.family in ("idefics3", "smolvlm"):  # by entry, filled up with blank images
            padded = np.zeros((len(signs), counts.max(), *pixels.shape[1:]))
            padded[np.arange(counts.max()) < counts[:, None]] = pixels
            pixels = padded
        feeds = {
            "input_ids": np.where(signs == "#", families.IMAGE, rng.integers(3, 50, signs.shape)),
            "attention_mask": (signs != "_").astype(np.int64),
            "pixel_values": pixels.astype("f4"),
        }
        if self.family in BOTH_WAYS:
            feeds["token_type_ids"] = (signs == BOTH_WAYS[self.family]).astype(np.int64)
        return feeds

    def steps(self, feeds, cuts):
        text = {name: x for name, x in feeds.items() if name != "pixel_values"}
        cache = self.session.prime({"pixel_values": feeds["pixel_values"]})
        spans = np.split(np.arange(feeds["input_ids"].shape[1]), cuts)
        steps = [self.session.step(cache, {n: x[:, s] for n, x in text.items()}) for s in spans]
        return np.concatenate([step["logits"] for step in steps], 1)

    def check(self, feeds, cuts):
        expected = self.model(**{name: torch.tensor(x) for name, x in feeds.items()}).logits.numpy()
        shown, limit = feeds["attention_mask"] == 1, 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(self.steps(feeds, cuts)[shown], expected[shown], atol=limit)

    def check_that_only_prime_sees_images(self):
        for name in ("prime", "query"):
            model = onnx.load(self.bundle.folder / f"{name}.onnx", load_external_data=False)
            sees = "pixel_values" in [value.name for value in model.graph.input]
            convolves = "Conv" in [node.op_type for node in model.graph.node]
            assert sees == convolves == (name == "prime")
        assert not any("again" in note for note in self.bundle.manifest.report["notes"])


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return Case("llava", tmp_path_factory.mktemp("llava"))


def test_the_vision_tower_runs_in_prime(llava):
    llava.check_that_only_prime_sees_images()


@pytest.mark.parametrize(
    "entries",
    [
        ["####......."],
        [".####..########..."],
        [".####.....", "___.####..", "..####..__"],
        ["....####.####..", "####.####......"],
    ],
)
def test_any_division_of_a_prompt_matches_pytorch(llava, entries):
    feeds, length = llava.feeds(*entries), len(entries[0])
    for cuts in [[], range(1, length), *([cut] for cut in range(1, length))]:
        llava.check(feeds, cuts)


def test_entries_with_unequal_numbers_of_images_take_them_in_one_step(llava):
    feeds = llava.feeds("..............", "..####.####...", "_____.####....")
    llava.check(feeds, [1, 11, 12])
    for cut in range(3, 11):
        with pytest.raises(ortkv.GuardError, match="placeholder"):
            llava.steps(feeds, [cut])


def test_a_long_prompt_with_unequal_numbers_of_images_is_not_cut(llava):
    gap = "." * 520
    llava.check(llava.feeds(f".####{gap}####.", f".####{gap}....."), [])


@pytest.mark.parametrize(
    ("entries", "images"),
    [([".#..."], 1), ([".###."], 1), ([".#####."], 1), ([".###..", ".####."], 2)],
)
def test_image_tokens_that_do_not_fit_raise(llava, entries, images):
    feeds = llava.feeds(*entries, images=images)
    for cuts in ([], [2]):
        with pytest.raises(ortkv.GuardError, match="image tokens must"):
            llava.steps(feeds, cuts)


def test_an_image_whose_tokens_see_each_other_is_cached_unless_a_step_cuts_it(tmp_path):
    gemma = Case("gemma3", tmp_path)
    gemma.check_that_only_prime_sees_images()
    feeds = gemma.feeds(".####..####........", "_####..####........")
    gemma.check(feeds, [1, 5, 6, *range(11, 19)])
    with pytest.raises(ortkv.GuardError, match="the mask hides"):
        gemma.steps(feeds, [3])


@pytest.mark.long
def test_a_prompt_whose_tokens_see_each_other_is_cached_as_one_step(tmp_path):
    pali = Case("paligemma", tmp_path)
    pali.check_that_only_prime_sees_images()
    feeds = pali.feeds("####ppp....", "__####p....")
    pali.check(feeds, range(7, 11))
    with pytest.raises(ortkv.GuardError, match="the mask hides"):
        pali.steps(feeds, [6])


@pytest.mark.long
@pytest.mark.parametrize("family", ["vipllava", "internvl", "aya_vision", "idefics3", "smolvlm"])
def test_other_families_match_pytorch(family, tmp_path):
    case = Case(family, tmp_path)
    case.check_that_only_prime_sees_images()
    case.check(case.feeds(".####.####..", "__####.####."), range(1, 12))
    case.check(case.feeds(".####.####..", "_____.####.."), [10, 11])
