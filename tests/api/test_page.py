"""The page at `/`, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.harness import Server, refused

KEY = "secret-of-the-team"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
COSINE = {"op": "cos", "inputs": ["x"], "outputs": ["x"]}
ENDLESS = {"op": "repeat", "count": 10**9, "tensors": {"x": 1.0}, "steps": [COSINE], "timeout_s": 600}
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# Chromium logs every request that fails, even one that the page deals with.
PROVOKED = re.compile(r"Failed to load resource: .*(status of (401|422)|ERR_INTERNET_DISCONNECTED)")

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    flags, keys = ("--devices", "numpy,opencl:cpu"), {"GPUJOBS_API_KEYS": f"team:{KEY}"}
    with Server(tmp_path_factory.mktemp("page"), *flags, env=keys, key=KEY, wait=False) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """For this module alone: while Playwright is open, an event loop is running in this thread."""
    chromium = shutil.which("chromium")
    assert chromium, "Chromium is not on PATH; scripts/system-packages chromium installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*FLAGS, "--no-first-run"])


@pytest.fixture
def page(service, browser):
    urls, errors = [], []
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.clock.install()
        page.goto(service.url)
        yield page
        assert page.locator("main img, main b").count() == 0
    assert [url for url in urls if not url.startswith(f"{service.url}/") or KEY in url] == []
    assert [error for error in errors if not PROVOKED.match(error)] == []


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def set_offline(page, is_offline):
    page.context.set_offline(is_offline)
    page.clock.fast_forward(1000)  # To the next poll.


def run(page, **texts):
    for label, text in texts.items():
        page.get_by_role("textbox", name=label).fill(text)
    page.keyboard.press("Control+Enter")
    return page.locator("#result")


def test_the_page_asks_for_a_key_and_then_follows_devices_and_jobs(service, page):
    stranger = service.with_key(None).http
    assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]
    assert not [path for path in stranger.get("/openapi.json").json()["paths"] if re.match("/$|/page", path)]
    refused(stranger.get("/page/absent.js"), "not_found", status=404)

    enter_key(page, "wrong, and not Latin-1: ключ")
    expect(page.get_by_role("alert")).to_have_text("The service does not know that key.")
    problem = refused(service.post(op=MARKUP), "invalid_job")
    url = service.submit(ENDLESS, label=MARKUP, device="numpy")
    enter_key(page, KEY)
    card = page.get_by_role("article").filter(has_text="numpy:0")
    expect(card).to_contain_text(re.compile(r"ready.*1 running"))
    expect(page.locator("#queue li")).to_contain_text(MARKUP)

    failure = page.locator("#recent details").filter(has_text=problem["job"])
    failure.locator("summary").press("Enter")
    expect(failure.locator(".problem")).to_contain_text(problem["detail"])
    page.get_by_role("button", name="Cancel").click()
    failure.locator(".id code").select_text()
    failure.locator("summary").focus()
    expect(page.locator("#recent li").first).to_contain_text(f"cancelled{MARKUP}")
    expect(page.locator("#queue li")).to_have_count(0)
    assert service.record(url)["status"] == "cancelled"

    set_offline(page, True)
    expect(page.get_by_role("alert")).to_contain_text("the service does not answer")
    set_offline(page, False)
    expect(page.get_by_role("status")).to_have_text("live")
    expect(card.locator(".memory")).to_contain_text(re.compile(r"[\d.]+ / [\d.]+ .iB"))
    expect(card.locator(".load .line")).to_have_attribute("d", re.compile(r"M-\d+,[\d.]+[LM]"))
    expect(failure.locator(".problem")).to_be_visible()
    expect(failure.locator("summary")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == problem["job"]

    page.reload()
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0


def test_the_box_runs_what_was_typed_and_shows_what_was_answered(page):
    enter_key(page, KEY)
    page.get_by_label("Device", exact=True).select_option("numpy:0")
    result = run(page, Job='{"op": "add", "inputs": [[9007199254740993, -9223372036854775807], 2]}')
    expect(result).to_contain_text("on numpy:0")
    expect(result.locator("pre")).to_have_text("[9007199254740995, -9223372036854775805]")
    expect(run(page, Job='{"op": "add", "inputs": [1.0, 2]}')).to_contain_text("float64 []3.0")
    expect(run(page, Job='{"op": "negative", "inputs": [[NaN, Infinity]]}')).to_contain_text("[NaN, -Infinity]")
    expect(run(page, Job='{"op": "arange", "stop": 10000}')).to_contain_text("[0, 1, 2, …, 9997, 9998, 9999]")
    page.get_by_label("Steps").check()
    expect(run(page)).to_contain_text("best float32 [256]")

    page.get_by_label("Device", exact=True).select_option("default")
    page.get_by_label("OpenCL kernel").check()
    expect(run(page)).to_contain_text("[12.5, 25.0, 37.5, 50.0]")
    expect(run(page, Source=f"\n#error {MARKUP}")).to_contain_text("build_failed")
    expect(result.locator("pre")).to_contain_text(re.compile(f":2:.*{re.escape(MARKUP)}"))

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
