"""The code in the README and the manual runs, and their links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What the pages leave to the reader.
PRELUDE = """
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(160, 4), shuffle=True)
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
step = trained = 0

def train(batch):
    global trained
    trained += 1
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
"""


def python_blocks(page):
    text = (ROOT / page).read_text()
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_blocks(folder, blocks):
    os.chdir(folder)
    names = {}
    for block in (PRELUDE, *blocks):
        exec(block, names)
    names["checkpointer"].close()
    return names["trained"], names["model"].module.weight.tolist()


def test_the_readmes_loop_saves_and_resumes(tmp_path):
    blocks = python_blocks("README.md")[:1]
    (first, weights), _ = run_ranks(2, run_blocks, tmp_path, blocks)
    (second, resumed), _ = run_ranks(2, run_blocks, tmp_path, blocks)
    assert (first, second) == (240, 40)
    assert resumed == weights


def test_the_guide_runs_from_top_to_bottom(tmp_path):
    run_ranks(2, run_blocks, tmp_path, python_blocks("docs/guide.md"))
    runs = {path.parent.parent.name for path in tmp_path.rglob("manifest.json")}
    assert runs == {"async-checkpoints", "first", "kept"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
