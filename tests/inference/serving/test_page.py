"""The chat page, in a real browser."""

import shutil
import time

import pytest
from peft import LoraConfig, get_peft_model
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForCausalLM

from tests.support import helpers
from tests.support.parrot import save_parrot
from tests.support.servers import running_server, wait_until

SCRIPT = "</div><script>window.ran=1</script><img src=x onerror='window.ran=1'>"


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_two_models_chat_side_by_side_behind_a_key_and_their_text_stays_text(tmp_path, monkeypatch):
    says = f"<think>\n<b>Hm</b>\n</think>\n\n{SCRIPT}<|im_end|>"
    base = save_parrot(tmp_path / "base", helpers.make_tokenizer(), [{"role": "user", "content": "<i>Hi</i>"}], says)
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=2))
    adapter.save_pretrained(tmp_path / "adapter")
    options = {"name": "base", "adapters": {"<u>tuned</u>": tmp_path / "adapter"}, "api_key": "s3cret"}
    expect.set_options(timeout=60_000)
    with running_server(base, **options) as server, sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("console", lambda note: note.type == "error" and "401" not in note.text and problems.append(note.text))
        page.on("pageerror", lambda error: problems.append(error))
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        expect(page.locator("#problem")).to_contain_text("needs its key")
        page.fill("#key", "s3cret")
        page.press("#key", "Enter")
        page.check("#compare")
        expect(page.get_by_label("Second model")).to_have_value("<u>tuned</u>")
        page.fill("#message", "<i>Hi</i>")
        page.click("#send")
        expect(page.locator(".content")).to_have_text([SCRIPT] * 2)
        expect(page.locator(".reasoning")).to_have_text(["<b>Hm</b>"] * 2)
        assert page.locator("main :is(script, img, b, i, u)").count() == 0 and page.evaluate("() => window.ran") is None

        step = server.engine.step  # The second reply is question marks without end.
        monkeypatch.setattr(server.engine, "step", lambda: time.sleep(0.05) or step())
        page.fill("#message", more := "Go on. " * 8)
        with page.expect_request("**/chat/completions") as sent:
            page.click("#send")
        assert [each["content"] for each in sent.value.post_data_json["messages"]] == ["<i>Hi</i>", SCRIPT, more]
        expect(page.locator(".content").last).to_contain_text("???")
        page.click("#stop")
        expect(page.locator(".note")).to_have_text(["", "Stopped."] * 2)
        wait_until(lambda: server.engine.is_idle)
        page.screenshot(path=tmp_path / "page.png")
        page.click("#clear")
        expect(page.locator(".reply")).to_have_count(0)
        assert not problems
