"""A module's or optimizer's own saving and loading code runs, as it does in torch."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from torch import nn

from asyncckpt import AsyncCheckpointer, MismatchError
from tests.differential import modules, recipes
from tests.differential.test_models import compare
from tests.faults.job import Notes

PLAIN = recipes.Recipe(
    "plain", ("linear",), "plain", "AdamW", 1, "none", (), False, False, 3, False, False
)
CASES = {
    **{name: replace(PLAIN, layers=(name,)) for name in modules.LAYERS},
    **{f"root with {name}": replace(PLAIN, root=name) for name in modules.ROOTS},
    **{
        f"optimizer {name}": replace(PLAIN, optimizer=name)
        for name in recipes.OPTIMIZERS
    },
    "a version behind a plain object": replace(PLAIN, layers=("versioned",), held=True),
    "a lazy layer behind a plain object": replace(PLAIN, layers=("lazy",), held=True),
    "a lazy layer beside one that cannot be copied": replace(
        PLAIN, layers=("lazy", "pruned"), root="prefixed"
    ),
    "a saving hook that writes a buffer": replace(PLAIN, layers=("flushes", "lazy")),
    "groups that part from one tensor rate": replace(
        PLAIN, optimizer="tensor rate", groups=2, changes=((1, "lower_a_rate"),)
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact_and_says_nothing(tmp_path, name):
    assert compare(CASES[name], tmp_path) == "exact"


def save_and_load(saved, loading, path, **options):
    AsyncCheckpointer({"model": saved}, path).save(1).result()
    return AsyncCheckpointer({"model": loading}, path).load(**options)


def test_the_name_of_a_modules_file_does_not_matter(tmp_path):
    file = tmp_path / "lightning_model.py"
    file.write_text(
        "from torch import nn\n"
        "class Model(nn.Linear):\n"
        "    count = 0\n"
        "    def state_dict(self, **options):\n"
        "        return {**super().state_dict(**options), 'count': self.count}\n"
        "    def _load_from_state_dict(self, state, *rest):\n"
        "        self.count = state.pop('count')\n"
        "        super()._load_from_state_dict(state, *rest)\n"
    )
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    saved, loading = module.Model(2, 2), module.Model(2, 2)
    saved.count = 7
    save_and_load(saved, loading, tmp_path / "run")
    assert loading.count == 7


def test_draws_in_a_state_dict_change_neither_run(tmp_path):
    class Sampling(Notes):
        def state_dict(self):
            return {"probe": torch.rand(2)}

    checkpointer = AsyncCheckpointer({"object": Sampling()}, tmp_path)
    torch.manual_seed(0)
    expected = torch.rand(1)
    torch.manual_seed(0)
    checkpointer.save(1).result()
    assert torch.rand(1) == expected
    checkpointer.load()
    assert torch.rand(1) == expected


def test_loading_code_that_does_not_resize_is_no_excuse_for_another_shape(tmp_path):
    saved, loading = modules.Versioned(), modules.Versioned()
    saved.bias = nn.Parameter(torch.zeros(3))
    before = loading.weight.clone()
    with pytest.raises(MismatchError, match=r"model/bias is \[3\]"):
        save_and_load(saved, loading, tmp_path)
    assert torch.equal(loading.weight, before)


def test_loading_code_is_told_the_version_that_was_saved(tmp_path):
    class Older(modules.Versioned):
        _version = 2

    saved, loading = Older(), modules.Versioned()
    save_and_load(saved, loading, tmp_path)
    assert torch.equal(loading.bias, saved.bias + 1)


def test_a_weight_that_loading_code_replaces_stays_the_optimizers(tmp_path):
    class Assigns(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            for key in ("weight", "bias"):
                setattr(self, key, nn.Parameter(state[prefix + key].clone()))

    saved, loading = Assigns(2, 2), Assigns(2, 2)
    weight = loading.weight
    save_and_load(saved, loading, tmp_path)
    assert loading.weight is weight
    assert torch.equal(weight, saved.weight)


class TextVersion(torch.nn.Linear):
    _version = "0.0.5"

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.told = metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_version_that_is_no_number_is_handed_back(tmp_path):
    AsyncCheckpointer({"model": TextVersion(2, 2)}, tmp_path).save(1).result()
    model = TextVersion(2, 2)
    AsyncCheckpointer({"model": model}, tmp_path).load()
    assert model.told == "0.0.5"
