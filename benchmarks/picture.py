"""Takes the README's picture from the top of the demo's report. Run `make demo` first; it needs Chromium."""

import base64
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests" / "support"))
import browsing  # noqa: E402

if __name__ == "__main__":
    with browsing.launch() as browser:
        browsing.show(browser, ROOT / "pyclever-demo" / "report.html")
        top, ranking = (browser.find_element("css selector", one).rect for one in (".words", ".ranking"))
        height = ranking["y"] + ranking["height"] - top["y"] + 45
        clip = {"x": top["x"] - 10, "y": top["y"] - 40, "width": top["width"] + 20, "height": height, "scale": 1}
        shot = browser.execute_cdp_cmd("Page.captureScreenshot", {"captureBeyondViewport": True, "clip": clip})
    (ROOT / "docs" / "report.png").write_bytes(base64.b64decode(shot["data"]))
