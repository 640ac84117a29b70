"""The services that pages go to."""

from gpusleuth.act.receivers.alertmanager import Alertmanager
from gpusleuth.act.receivers.interface import Receiver
from gpusleuth.act.receivers.pagerduty import PagerDuty
from gpusleuth.act.receivers.slack import SlackBot, SlackWebhook
from gpusleuth.act.receivers.webhook import Webhook
from gpusleuth.act.settings import ReceiverSettings


def open_receiver(name: str, settings: ReceiverSettings) -> Receiver:
    """Reads its secrets once, so that a missing one is known before the first incident."""
    key = f"act.receivers.{name}"
    if slack := settings.slack:
        if slack.webhook_url:
            return SlackWebhook(slack.webhook_url, f"{key}.slack.webhook_url")
        return SlackBot(slack, f"{key}.slack")
    if settings.pagerduty:
        return PagerDuty(settings.pagerduty, f"{key}.pagerduty")
    if settings.alertmanager:
        return Alertmanager(settings.alertmanager, f"{key}.alertmanager")
    assert settings.webhook
    return Webhook(settings.webhook, f"{key}.webhook")
