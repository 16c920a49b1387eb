"""Takes docs/report.png from the top of the demo's report. Run `make demo` first; it needs Chromium."""

import base64
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests" / "support"))
import browsing  # noqa: E402

if __name__ == "__main__":
    with browsing.launch() as browser:
        browsing.show(browser, ROOT / "pyclever-demo" / "report.html")
        top, chart = (browser.find_element("css selector", one).rect for one in ("h2", ".chart"))
        height = chart["y"] + chart["height"] - top["y"]
        clip = {"x": top["x"] - 10, "y": top["y"] + 5, "width": top["width"] + 20, "height": height + 5, "scale": 1}
        shot = browser.execute_cdp_cmd("Page.captureScreenshot", {"captureBeyondViewport": True, "clip": clip})
    (ROOT / "docs" / "report.png").write_bytes(base64.b64decode(shot["data"]))
