"""Reading a report's page in Chromium."""

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def first_row(page, section):
    return dict(zip(texts(page, f"{section} th"), texts(page, f"{section} tr:first-child td"), strict=True))


def tip(page):
    return page.inner_text("#tip") if page.is_visible("#tip") else None


def tip_after(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return tip(page)


def in_view(page):
    """The timeline's first microsecond, and how many it shows."""
    return [float(page.get_attribute("#timeline", f"data-{name}")) for name in ("from", "span")]
