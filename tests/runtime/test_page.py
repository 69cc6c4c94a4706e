"""The HTML page, in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pytest

import rabbet as rb
from tests.runtime.networks import HOSTILE, chain, sines

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

# The page's policy lets no other script run in it, so it is driven from a page around it.
DRIVER = """<iframe src="page.html" width="1300" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const texts = (query) => all(query).map((x) => x.textContent);
  document.querySelector("pre").textContent = JSON.stringify((() => { %s })());
};
</script>"""


def browse(folder, page, script):
    (folder / "page.html").write_text(page, "utf-8")
    (folder / "driver.html").write_text(DRIVER % script)
    options = ["--headless", "--no-sandbox", "--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [CHROMIUM, *options, *offline, "--enable-logging=stderr", "--dump-dom", (folder / "driver.html").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ":CONSOLE" not in result.stderr
    return json.loads(html.unescape(re.search("<pre>(.*)</pre>", result.stdout)[1]))


def test_a_profile_shows_backends_copies_and_names_as_text(tmp_path):
    page = rb.compile(sines(HOSTILE), ["device-sines", "watched"]).profile(runs=1).to_html(HOSTILE)
    seen = browse(
        tmp_path,
        page,
        """all(".row.kernel")[1].click();
        return {
          title: texts("h1")[0], rows: texts(".row b"), ports: texts(".row.input .faint"), injected: all("img").length,
          colours: all(".row.kernel").map((x) => x.style.getPropertyValue("--colour")), details: texts("#details p"),
          blocks: all("#timeline rect:not(.cursor)").length, arenas: all("#arenas svg").length,
        };""",
    )
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert seen["title"] == shown
    assert seen["rows"] == ["x", "sin", "copy first", "exp", f"copy {shown}", "sin", "y"]
    assert seen["details"][:2] == [f"{shown} Exp", "not device-sines: it is not in the table"]
    assert seen["colours"][0] == seen["colours"][2] != seen["colours"][1]
    assert (seen["ports"], seen["injected"], seen["blocks"], seen["arenas"]) == (["input, copied"], 0, 7, 2)


def test_a_layer_is_found_among_two_thousand(tmp_path):
    page = rb.compile(chain(2000), ["watched"]).explain().to_html()
    seen = browse(
        tmp_path,
        page,
        """const search = page.getElementById("search"), graph = page.getElementById("graph");
        search.value = "LAYER 1777";
        search.dispatchEvent(new Event("input"));
        const row = all(".selected")[0].getBoundingClientRect(), frame = graph.getBoundingClientRect();
        const found = texts(".selected .chip");
        graph.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowDown"}));
        const visible = frame.top <= row.top && row.bottom <= frame.bottom;
        return [all(".row").length, texts("#matches"), found, visible, texts("#details p")[0]];""",
    )
    assert seen == [2002, ["1 found"], ["layer 1777"], True, "layer 1778 Sin"]
