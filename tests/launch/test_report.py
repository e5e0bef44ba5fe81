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


def test_ids_stay_text_and_every_plot_is_drawn(isolated, shop, trained, tmp_path, command):
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    log = pd.read_parquet(shop)
    log = log.assign(item_id=log.item_id.astype(str) + MARKUP, user_id=log.user_id.astype(str) + MARKUP)
    distgrow.train(log, run := tmp_path / "<b>$run", {"train.max_steps": 30, "model.memory": False})
    other = shutil.copytree(trained, tmp_path / "other")
    page = tmp_path / "report.html"
    assert command("report", run, other, "--out", page)[0] == 0

    def shown(path):
        browser = (
            "chromium",
            "--headless",
            "--no-sandbox",
            f"--user-data-dir={tmp_path}/browser",
            "--window-size=800,600",
        )
        return subprocess.run(
            [*isolated, *browser, "--dump-dom", path.as_uri()],
            capture_output=True,
            text=True,
            check=True,
            timeout=100,
        ).stdout

    dom = shown(page)
    names = [html.unescape(text) for text in re.findall(r">([^<>]*)</code>", dom)]
    assert sum(bool(re.fullmatch(r"\d+" + re.escape(MARKUP), name)) for name in names) > 100
    tags = re.findall(r"<(\w+)", re.sub(r'title="[^"]*"', "", dom))
    assert tags.count("img") == 3 and not {"script", "b", "link"} & set(tags) and "://" not in dom
    for text in (
        f"{distgrow.evaluate(other)['ndcg@10']:.4f}",
        "transitions",
        "different events",
        "model.memory",
    ):
        assert text in dom
    (tmp_path / "probed.html").write_text(re.sub("<meta http-equiv[^>]*>", PROBE, page.read_text()))
    assert '{"drawn":[true,true,true],"overflow":false}' in shown(tmp_path / "probed.html")
