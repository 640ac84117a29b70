"""What the pager needs to know of a service."""

from abc import ABC, abstractmethod

from gpusleuth.act.page import Page

Handle = dict[str, str]


class Receiver(ABC):
    # The least time between requests.
    pause_s: float = 0
    # An update disturbs no one, so it is sent for every revision and not only for news.
    updates_quietly = True
    # How often an open page must be sent again, if the service would forget it.
    refresh_s: float = 0

    def reaches(self, page: Page) -> bool:
        return True

    @abstractmethod
    def send(self, page: Page, handle: Handle) -> Handle:
        """Opens, updates or closes the page. `handle` is what the last call for it returned."""
