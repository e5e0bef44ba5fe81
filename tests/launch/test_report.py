"""The report in a real browser, which has no network."""

import html
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

import distgrow

MARKUP = '<img src=x onerror="document.title=1"></code><script>document.title=2</script> $x^$ &amp; {{ 7*7 }}'
# Run in the page, from a copy that allows it: what the browser made of the page.
PROBE = """<script>addEventListener("load", () => { document.body.innerHTML = JSON.stringify({
  drawn: [...document.images].map(image => image.naturalWidth > 0),
  overflow: document.documentElement.scrollWidth > innerWidth,
}) })</script>"""


def rendered(path, isolated):
    """The page's DOM, once Chromium has loaded it."""
    profile = f"--user-data-dir={path.parent}/browser"
    browser = ["chromium", "--headless", "--no-sandbox", profile, "--window-size=800,600"]
    command = [*isolated, *browser, "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=100).stdout


def test_ids_stay_text_and_every_plot_is_drawn(isolated, shop, trained, tmp_path, command):
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    log = pd.read_parquet(shop)
    log = log.assign(item_id=log.item_id.astype(str) + MARKUP, user_id=log.user_id.astype(str) + MARKUP)
    run = tmp_path / "<b>$run"
    distgrow.train(log, run, {"train.max_steps": 30, "model.memory": False})
    other = shutil.copytree(trained, tmp_path / "other")
    page = tmp_path / "report.html"
    status, _, _ = command("report", run, other, "--out", page)
    assert status == 0

    dom = rendered(page, isolated)
    ids = [html.unescape(text) for text in re.findall(r">([^<>]*)</code>", dom)]
    intact_ids = [name for name in ids if re.fullmatch(r"\d+" + re.escape(MARKUP), name)]
    assert len(intact_ids) > 100
    tags = re.findall(r"<(\w+)", re.sub(r'title="[^"]*"', "", dom))
    assert tags.count("img") == 3
    assert not {"script", "b", "link"} & set(tags)
    assert "://" not in dom

    ndcg = distgrow.evaluate(other)["ndcg@10"]
    for text in (f"{ndcg:.4f}", "<td>distgrow</td>", "transitions", "different events", "model.memory"):
        assert text in dom
    assert "PreferGrow" not in dom

    probed = tmp_path / "probed.html"
    probed.write_text(re.sub("<meta http-equiv[^>]*>", PROBE, page.read_text()))
    assert '{"drawn":[true,true,true],"overflow":false}' in rendered(probed, isolated)
