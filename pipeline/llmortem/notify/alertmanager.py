"""Alertmanager's API v2, so that a team's routes and silences apply."""

import re
from datetime import datetime, timedelta
from typing import Any

import requests

from llmortem.notify.notice import DeliveryError, Notice
from llmortem.notify.wording import body_of, inert, title_of

_TIMEOUT_S = 30
_LONGEST_DESCRIPTION = 3000
# A batch may be an hour away, or fail once. Each batch renews an alert that is still open.
_OPEN_FOR = timedelta(hours=3)
# An alert that arrives resolved notifies nobody. This outlasts the default group_wait and group_interval.
ANNOUNCED_FOR = timedelta(minutes=15)


class AlertmanagerChannel:
    keeps_alerts, is_pager = True, False

    def __init__(self, urls: str, token: str | None, labels: dict[str, str], now: datetime) -> None:
        """`urls` lists each member of a cluster, since Alertmanager must not be put behind a load balancer."""
        bases = re.split(r"[\s,]+", urls.strip())
        if not all(re.match(r"https?://[^/]", base) for base in bases):
            raise DeliveryError("it must hold Alertmanager's address, such as http://127.0.0.1:9093")
        self._urls = [re.sub(r"(?:/api/v2/alerts)?/*$", "", base) + "/api/v2/alerts" for base in bases]
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._labels, self._now = labels, now

    def send(self, notice: Notice) -> None:
        lasts = {"once": ANNOUNCED_FOR, "closes": timedelta(0)}.get(notice.phase, _OPEN_FOR)
        link = notice.report_link()
        annotations = {
            "summary": title_of(notice.blocks),
            "description": body_of(notice.blocks, link, _LONGEST_DESCRIPTION),
        }
        is_for_nobody = notice.is_silent and notice.phase == "once"
        alerts = [] if is_for_nobody else [self._alert(notice.labels, annotations, link, lasts)]
        if notice.former_labels:
            alerts.append(self._alert(notice.former_labels, annotations, link, timedelta(0)))
        problems = [self._post(url, alerts) for url in self._urls]
        if problems[0] and all(problems):
            raise problems[0]

    def _alert(
        self, labels: dict[str, str], annotations: dict[str, str], link: str | None, lasts: timedelta
    ) -> dict[str, Any]:
        """Alertmanager keeps the earliest start that it was sent, so a renewal does not move it."""
        return {
            "labels": {name: inert(value) for name, value in labels.items()} | self._labels,
            "annotations": annotations,
            "startsAt": (self._now - timedelta(minutes=1)).isoformat(),
            "endsAt": (self._now + lasts).isoformat(),
        } | ({"generatorURL": link} if link else {})

    def _post(self, url: str, alerts: list[dict[str, Any]]) -> DeliveryError | None:
        try:
            answer = requests.post(url, json=alerts, headers=self._headers, timeout=_TIMEOUT_S, allow_redirects=False)
        # Their text holds the address.
        except (requests.RequestException, ValueError) as error:
            return DeliveryError(f"Alertmanager could not be reached ({type(error).__name__})")
        status = answer.status_code
        return None if 200 <= status < 300 else DeliveryError(f"Alertmanager answered HTTP {status}", status)
