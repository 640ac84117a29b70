# Whom the Compose stack pages; see docs/act.md. Put the secrets in act.env, beside .env.
act:
  drain:
    dry_run: true  # this container reaches no scheduler
  # receivers:
  #   ops:
  #     slack: {token: {env: SLACK_TOKEN}, channel: "#gpu-ops"}
