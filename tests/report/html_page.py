"""Parsing an HTML report for assertions."""

from html.parser import HTMLParser

HTML_INJECTION = "<script>alert(1)</script>\"'><img src=//example.invalid/x>{{7*7}}"


class HtmlPage(HTMLParser):
    """The tags, visible texts and second-level headings of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.headings = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.lasttag != "style":
            self.texts.append(data.strip())
            self.headings += [data] * (self.lasttag == "h2")

    def get_attribute_values(self, attribute):
        """Return the value of `attribute` in every tag that has it."""
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]

    def is_inert(self):
        """Return True if the page has no script, loads no resource, and has only relative links."""
        active = {"script", "img", "link", "iframe"} & {tag for tag, _ in self.tags}
        return (
            not active
            and not self.get_attribute_values("src")
            and all(link.startswith("./") for link in self.get_attribute_values("href"))
        )
