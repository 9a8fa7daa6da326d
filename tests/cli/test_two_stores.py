"""``diff`` between stores that need different options."""

import json

from asyncckpt.storage import Storage
from tests.cli.conftest import cli, save_three


def test_each_side_has_its_own_options(moto, gcs, tmp_path, monkeypatch):
    first, second = moto.fresh_url(), gcs.fresh_url()
    save_three(first, storage_options=moto.options)
    (theirs := tmp_path / "options.json").write_text(json.dumps(gcs.options))
    ours = {"ASYNCCKPT_STORAGE_OPTIONS": json.dumps(moto.options)}
    assert not cli(
        "copy", first, second, "--target-storage-options", theirs, **ours
    ).code
    both = ("diff", first, second, "--other-storage-options", theirs, "--json")
    assert cli(*both, **ours).json["equal"]
    report = cli(*both, "--step", 10, "--step", 30, **ours).json
    assert "model/1.weight" in [each["name"] for each in report["differences"]]
    assert cli("diff", first, "--other-storage-options", theirs, **ours).code == 2

    # Left without options, another kind of store must not get the first one's.
    given, init = {}, Storage.__init__

    def noting(self, location, options=None, **rest):
        if location.protocol == "gs":
            given[location.protocol], options = options, gcs.options
        init(self, location, options, **rest)

    monkeypatch.setattr(Storage, "__init__", noting)
    assert cli("diff", first, second, **ours).code == 0
    assert given == {"gs": None}
