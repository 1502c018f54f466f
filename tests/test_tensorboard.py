"""A real TensorBoard in a real browser shows the dashboard. Screenshots are left in the test's temporary folder."""

import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.models import Model, blobs, mlp

CHROMIUM = shutil.which("chromium")
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def address(fit):
    loaders = DataLoader(blobs(64, 1, spread=3.0), 16, shuffle=True), DataLoader(blobs(256, 2, spread=3.0), 64)
    callbacks = vp.diagnostics({"isotropic": vp.Isotropic(), "<b>a*b*": vp.AdamLike()}, every_n_steps=40)
    result = fit(Model(mlp(64)), callbacks, *loaders, max_steps=400, limit_val_batches=0, figures=True)
    command = [sys.executable, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", "--load_fast=false"]
    with subprocess.Popen(
        [*command, "--logdir", result.trainer.logger.log_dir], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(match[0] for line in server.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.kill()


@pytest.mark.skipif(CHROMIUM is None, reason="needs `chromium` on the PATH")
def test_every_tab_has_content(address, tmp_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page(
            viewport={"width": 1500, "height": 1100}
        )
        page.route(re.compile(r"^(?!http://127\.0\.0\.1)"), lambda route: route.abort())
        expect.set_options(timeout=60_000)

        def tab(name, selector):
            page.goto("about:blank")
            page.goto(f"{address}/#{name}")
            expect(page.locator(selector).first).to_be_visible()
            page.screenshot(path=tmp_path / f"{name}.png")
            return page.locator(selector)

        tab("text", "tf-markdown-view table")
        expect(page.locator("tf-markdown-view").first).to_contain_text("Schedule <b>a*b*")
        expect(page.locator("tf-markdown-view").first).to_contain_text("Memorisation is harmful")
        tab("timeseries", "scalar-card line-chart")
        tab("histograms", "vz-histogram-timeseries path.outline")
        images = tab("images", "tf-image-loader img")
        expect(images).to_have_count(11)
        expect(images.first).to_have_js_property("naturalWidth", 1600)

        tab("custom_scalars", "tf-custom-scalar-multi-line-chart-card path")
        for question in ("memorising, and since when?", "minimum sharp?", "data bad?"):
            expect(page.get_by_text(question)).to_be_visible()
        margins = page.locator("tf-custom-scalar-margin-chart-card")
        expect(margins).to_have_count(5)
        expect(page.get_by_text("Penalty")).to_have_count(0)
        for chart in margins.all():
            chart.scroll_into_view_if_needed()
            expect(chart.locator(".area-plot path.area").first).to_have_attribute("d", re.compile(r"^M[\d.]"))
