"""Finding a sample in a browser, and coming back to it: the filter, the address and the history."""

FILTERS = {
    "cat": ["k4"],  # which has "cats", while k3 has "intricate" and "located"
    "test": ["t0"],  # and not k3's "latest"
    "eiffel tower": ["k3", "k4"],
    '"eiffel tower"': ["k4"],
    "“EIFFEL  tower": ["k4"],  # as a phone types it, and still open
    '"dog a brown"': [],  # a name, and then the start of its caption
    "dog train": ["k0", "k1"],
    "collar": ["k0"],
    "k3": ["k3"],
    "pet": ["k0"],
    "pe": ["k0", "k3"],  # an unfinished word: "pet" and "pea"
    "猫": ["k3"],
    "d.g (": [],
}


def listed(browser):
    return browser.each("li:not([hidden]) .key")


def opened(browser):
    return browser.each("[open] #key")


def test_the_filter(browser, page):
    browser.open(page)
    browser.click("#filter")
    found, said = {}, {}
    for text in FILTERS:
        browser.type(text)
        found[text], said[text] = listed(browser), browser.each("#matches")[0]
    assert found == FILTERS
    assert said["cat"] == "1 of the 6 on this page match."
    assert said["pe"] == "2 of the 6 on this page match, but only by the start of a word."


def test_the_address_and_the_history_keep_the_place(browser, page):
    browser.open(page)
    browser.click("#filter")
    browser.press(*"dog")
    browser.click(".card")
    browser.click("#next")
    assert browser.value("location.hash") == "#filter=dog&split=train&key=k1"
    browser.reload()
    assert opened(browser) == ["k1"]
    assert browser.each("#place") == ["train · 2 of 2"]
    browser.go(-1)
    assert not opened(browser)
    assert listed(browser) == ["k0", "k1"]
    browser.go(1)
    assert opened(browser) == ["k1"]
    with browser.awaiting("popstate"):
        browser.click("#close")
    assert browser.value("location.hash") == "#filter=dog"
    at, entries = browser.history()
    assert len(entries[at + 1 :]) == 1  # closing went back, and the two samples left one entry


def test_the_grid_follows_the_arrows(browser, page):
    browser.open(page, 320, 400)
    browser.click(".card")
    browser.press(*["ArrowRight"] * 5)
    with browser.awaiting("popstate"):
        browser.press("Escape")
    browser.settle()
    assert browser.each(":focus .key") == ["t0"]
    assert 0 < browser.place(":focus")[1] < 400


def test_links(browser, page):
    browser.open(page, 390, 760, phone=True, address="#filter=dog&split=train&key=k1")
    assert opened(browser) == ["k1"]
    with browser.awaiting("close"):
        browser.tap("#close")
    assert browser.value("location.hash") == "#filter=dog"
    assert listed(browser) == ["k0", "k1"]

    def follow(address):
        with browser.awaiting("popstate"):
            browser.value(f"location.hash = '{address}'")

    follow("filter=dog&key=k3")  # which that filter would hide
    assert browser.each("[open] #place") == ["train · 4 of 6"]
    follow("split=test&key=k3")
    assert not opened(browser)
    follow("key=<u>%")
    assert browser.each("#matches") == [" The sample <u>% is not on this page."]
