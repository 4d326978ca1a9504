# Prometheus alert rules. docs/operations.md says what to do about each.
groups:
  - name: kdedup
    rules:
      - alert: KdedupWindowShorterThanAsked
        expr: kdedup_window_held_seconds < 0.9 * kdedup_window_seconds
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The window of {{ $labels.topic }} holds only {{ $value | humanizeDuration }}, for lack of memory or disk.

      # A single one fires: the duplicates that came just too late are not seen at all.
      - alert: KdedupDuplicatesNearWindowEdge
        expr: increase(kdedup_duplicates_near_edge_total[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Duplicates on {{ $labels.topic }} come nearly too late for its window, so others may be passing.

      - record: topic:kdedup_dropped_share:rate5m
        expr: |
          sum without (outcome) (rate(kdedup_records_total{outcome="dropped"}[5m]))
          / (sum without (outcome) (rate(kdedup_records_total[5m])) > 0)

      # With no history to compare with, the usual share counts as 0.
      - alert: KdedupSuddenDrops
        expr: |
          topic:kdedup_dropped_share:rate5m > 0.2 + (
            avg_over_time(topic:kdedup_dropped_share:rate5m[6h] offset 30m)
            or 0 * topic:kdedup_dropped_share:rate5m
          )
          and sum without (outcome) (increase(kdedup_records_total{outcome="dropped"}[5m])) > 100
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.topic }} is being dropped, far more than usual."

      - alert: KdedupRecordsWithoutIdentity
        expr: |
          sum without (outcome) (rate(kdedup_records_total{outcome="no_identity"}[10m]))
          / sum without (outcome) (rate(kdedup_records_total[10m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.topic }} has no identity and passes unchecked."

      # One restart or leader move keeps the rate above zero for 5 minutes, which does not fire.
      - alert: KdedupUnsureForwards
        expr: rate(kdedup_unsure_total{reason!="evicted"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Duplicates may be passing on {{ $labels.topic }} ({{ $labels.reason }}).

      # A broker's death makes the lag grow for some seconds, which does not fire.
      - alert: KdedupBehindTheLog
        expr: kdedup_follow_lag_seconds > 30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: What others wrote to {{ $labels.topic }} in the last {{ $value | humanizeDuration }} is not in its window.

      # It is expected during a rollout, and shows when that is not complete.
      - alert: KdedupWritesBypassProxy
        expr: rate(kdedup_bypassed_records_total[10m]) > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: Some producers of {{ $labels.topic }} write past the proxy, so their duplicates are not stopped.

      - alert: KdedupRefusingBatches
        expr: rate(kdedup_refusals_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Producers of {{ $labels.topic }} keep being told to retry ({{ $labels.reason }}).

      - alert: KdedupStoreFailing
        expr: kdedup_store_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The proxy cannot save its decisions.

      - alert: KdedupAuditLinesLost
        expr: increase(kdedup_audit_lines_total{result="lost"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The audit file is missing lines.

      - alert: KdedupReloadFailed
        expr: kdedup_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The last reload failed, so the old settings are in force.
