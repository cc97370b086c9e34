"""Slack, Teams, mail, PagerDuty, webhooks and whatever else Apprise knows."""

import hashlib
import json
import logging
import re
from dataclasses import replace

from apprise import Apprise, AppriseAsset, NotifyFormat, NotifyType
from apprise.plugins.pagerduty import NotifyPagerDuty, PagerDutyAction
from apprise.plugins.workflows import NotifyWorkflows

from llmortem.notify.notice import DeliveryError, Notice
from llmortem.notify.wording import body_of, title_of

_TIMEOUT_S = 30
_LONGEST_BODY = 3000
_TYPES = {"bad": NotifyType.FAILURE, "warning": NotifyType.WARNING}
_BY_SEVERITY = {"critical": NotifyType.FAILURE, "warning": NotifyType.WARNING}
_HTTP_STATUS = re.compile(r"error=(\d{3})\b")

# Apprise logs addresses, with their tokens only partly hidden.
logging.getLogger("apprise").propagate = False


class AppriseChannel:
    def __init__(self, url: str) -> None:
        asset = AppriseAsset(app_id="llmortem", app_desc="llmortem", app_url="", image_url_mask="", image_url_logo="")
        try:
            service = Apprise.instantiate(url, asset=asset)
        # Some plug-ins raise on an address that they cannot parse, and quote it.
        except Exception:
            service = None
        if service is None:
            raise DeliveryError("it holds no URL that Apprise knows (a plain webhook starts with json:// or jsons://)")
        self._service, self._sender = service, Apprise(asset=asset)
        self._sender.add(service)
        self.keeps_alerts = self.is_pager = isinstance(service, NotifyPagerDuty)
        if isinstance(service, NotifyWorkflows):
            # Apprise stops at 1,000 characters, escapes included. Teams takes 28 KB.
            service.body_maxlen = 2 * _LONGEST_BODY
        # Apprise gives up after 4 s, and a receiver that is slower has the message all the same.
        service.socket_read_timeout = max(service.socket_read_timeout, _TIMEOUT_S)

    def send(self, notice: Notice) -> None:
        closes = notice.phase == "closes"
        if not notice.is_silent or (self.is_pager and closes):
            self._post(notice)
        former = notice.former_labels
        if self.is_pager and former and _page_key(former) != _page_key(notice.labels):
            self._post(replace(notice, labels=former, phase="closes"))

    def _post(self, notice: Notice) -> None:
        closes = notice.phase == "closes"
        if isinstance(self._service, NotifyPagerDuty):
            self._service.action, self._service.dedup = PagerDutyAction.MAP, _page_key(notice.labels)
        title = title_of(notice.blocks)
        # A service with no title of its own gets it at the head of the body.
        room = min(self._service.body_maxlen, _LONGEST_BODY) - (0 if self._service.title_maxlen else len(title) + 2)
        # Teams runs lines together unless a blank one parts them.
        line_end = "\n\n" if isinstance(self._service, NotifyWorkflows) else "\n"
        kind = _BY_SEVERITY.get(notice.labels["severity"]) if self.is_pager else _TYPES.get(notice.blocks[0].tone)
        with self._sender.notify(
            body_of(notice.blocks, notice.report_link(), room, line_end) or title,
            title,
            notify_type=NotifyType.SUCCESS if closes else kind or NotifyType.INFO,
            body_format=NotifyFormat.TEXT,
            timeout=2 * _TIMEOUT_S,
        ) as result:
            if not result:
                status = _HTTP_STATUS.search(" ".join(entry.message for entry in result.logs()))
                problem = f"answered HTTP {status[1]}" if status else "could not be reached, or refused the message"
                raise DeliveryError(f"{self._service.service_name} {problem}", int(status[1]) if status else None)


def _page_key(labels: dict[str, str]) -> str:
    """Under one key, a follow-up updates or resolves the page and wakes nobody. So a worsening gets a new one."""
    identity = (labels.get("incident") or json.dumps(labels, sort_keys=True)) + labels.get("escalation", "")
    return f"llmortem-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
