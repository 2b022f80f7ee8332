"""A phone's screen and a finger on it, for the tests that drive Chromium."""

PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}


def swipe_over(tab, chart):
    """Swipe up from the middle of a chart, and fail unless the page scrolls."""
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    before, box = tab.evaluate("scrollY"), chart.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    session = tab.context.new_cdp_session(tab)
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
    for moved in 30, 60, 90:
        points = [{"x": x, "y": y - moved}]
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": points})
    tab.wait_for_function("before => scrollY > before + 40", arg=before)
    session.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})  # with no fling
