import os
import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright

from experiments.dashboard import write_dashboard


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable_path is None:
        pytest.skip("requires chromium")
    # Chromium probes for a route to the internet when it starts, so it gets an empty network namespace.
    if shutil.which("unshare") and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0:
        wrapper_path = tmp_path_factory.mktemp("browser") / "chromium"
        wrapper_path.write_text(f'#!/bin/sh\nexec unshare -n {executable_path} "$@"\n')
        wrapper_path.chmod(0o755)
        executable_path = wrapper_path
    offline_arguments = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable_path, args=offline_arguments, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def page(browser):
    """A script error or an external request fails the test."""
    page = browser.new_page()
    script_errors = []
    requested_urls = []
    page.on("pageerror", lambda error: script_errors.append(error.stack))
    page.on("request", lambda request: requested_urls.append(request.url))
    yield page
    page.close()
    assert script_errors == []
    assert [url for url in requested_urls if not url.startswith(("file:", "data:", "blob:"))] == []


@pytest.fixture
def open_dashboard(page, tmp_path, monkeypatch):
    """Opens the dashboard of the given directories. Plotly is left out unless `with_charts` is set, to save time."""

    def open_page(*roots, with_charts=False):
        with monkeypatch.context() as patch:
            if not with_charts:
                patch.setattr("experiments.dashboard.page.get_plotlyjs", lambda: "var Plotly = { react() {} };")
            write_dashboard(roots, tmp_path / "page.html")
        page.goto("about:blank")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    return open_page
