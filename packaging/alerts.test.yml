# promtool test rules packaging/alerts.test.yml
# Each alert has a series that must fire and a near miss that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a window is short for lack of memory
    interval: 1m
    input_series:
      - { series: 'kdedup_window_seconds{topic="full"}', values: 3600x30 }
      - { series: 'kdedup_window_held_seconds{topic="full"}', values: 600x30 }
      - { series: 'kdedup_unsure_total{topic="full",reason="evicted"}', values: 0+100x30 }
      - { series: 'kdedup_window_seconds{topic="roomy"}', values: 3600x30 }
      - { series: 'kdedup_window_held_seconds{topic="roomy"}', values: 3600x30 }
    alert_rule_test:
      - eval_time: 20m
        alertname: KdedupWindowShorterThanAsked
        exp_alerts:
          - exp_labels: { topic: full, severity: warning }
            exp_annotations: { summary: "The window of full holds only 10m 0s, for lack of memory or disk." }
      - { eval_time: 20m, alertname: KdedupUnsureForwards }

  - name: duplicates have come near the window's edge lately
    interval: 1m
    input_series:
      - { series: 'kdedup_duplicates_near_edge_total{topic="lately"}', values: 0x40 1x20 }
      - { series: 'kdedup_duplicates_near_edge_total{topic="long_ago"}', values: 0x10 500x50 }
      - { series: 'kdedup_duplicates_near_edge_total{topic="never"}', values: 0x60 }
    alert_rule_test:
      - eval_time: 50m
        alertname: KdedupDuplicatesNearWindowEdge
        exp_alerts:
          - exp_labels: { topic: lately, severity: warning }
            exp_annotations:
              summary: Duplicates on lately come nearly too late for its window, so others may be passing.

  - name: drops are sudden against the topic's own past
    interval: 1m
    input_series:
      - { series: 'kdedup_records_total{topic="sudden",outcome="forwarded"}', values: 0+1000x70 }
      - { series: 'kdedup_records_total{topic="sudden",outcome="dropped"}', values: 0x60 1000+1000x9 }
      - { series: 'kdedup_records_total{topic="steady",outcome="forwarded"}', values: 0+1000x70 }
      - { series: 'kdedup_records_total{topic="steady",outcome="dropped"}', values: 0+1000x70 }
      - { series: 'kdedup_records_total{topic="quiet",outcome="forwarded"}', values: 0+1x70 }
      - { series: 'kdedup_records_total{topic="quiet",outcome="dropped"}', values: 0x60 1+1x9 }
    alert_rule_test:
      - eval_time: 10m
        alertname: KdedupSuddenDrops
        exp_alerts:
          - exp_labels: { topic: steady, severity: warning }
            exp_annotations: { summary: "50% of steady is being dropped, far more than usual." }
      - eval_time: 70m
        alertname: KdedupSuddenDrops
        exp_alerts:
          - exp_labels: { topic: sudden, severity: warning }
            exp_annotations: { summary: "50% of sudden is being dropped, far more than usual." }

  - name: many records lack an identity
    interval: 1m
    input_series:
      - { series: 'kdedup_records_total{topic="many",outcome="forwarded"}', values: 0+100x30 }
      - { series: 'kdedup_records_total{topic="many",outcome="no_identity"}', values: 0+300x30 }
      - { series: 'kdedup_records_total{topic="few",outcome="forwarded"}', values: 0+100x30 }
      - { series: 'kdedup_records_total{topic="few",outcome="no_identity"}', values: 0+1x30 }
      - { series: 'kdedup_records_total{topic="idle",outcome="no_identity"}', values: 5x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: KdedupRecordsWithoutIdentity
        exp_alerts:
          - exp_labels: { topic: many, severity: warning }
            exp_annotations: { summary: "75% of many has no identity and passes unchecked." }

  - name: unsure forwards and refusals go on, rather than happen once
    interval: 1m
    input_series:
      - { series: 'kdedup_unsure_total{topic="always",reason="in_doubt"}', values: 0+5x20 }
      - { series: 'kdedup_unsure_total{topic="once",reason="in_doubt"}', values: 0x10 500x9 }
      - { series: 'kdedup_refusals_total{topic="always",reason="store"}', values: 0+5x20 }
      - { series: 'kdedup_refusals_total{topic="once",reason="store"}', values: 0x10 500x9 }
    alert_rule_test:
      - eval_time: 13m
        alertname: KdedupUnsureForwards
        exp_alerts:
          - exp_labels: { topic: always, reason: in_doubt, severity: warning }
            exp_annotations: { summary: "Duplicates may be passing on always (in_doubt)." }
      - eval_time: 13m
        alertname: KdedupRefusingBatches
        exp_alerts:
          - exp_labels: { topic: always, reason: store, severity: warning }
            exp_annotations: { summary: "Producers of always keep being told to retry (store)." }

  - name: the follower stays behind, or producers keep bypassing the proxy
    interval: 1m
    input_series:
      - { series: 'kdedup_follow_lag_seconds{topic="flooded"}', values: 90x80 }
      - { series: 'kdedup_follow_lag_seconds{topic="failover"}', values: 1x69 45 1x9 }
      - { series: 'kdedup_bypassed_records_total{topic="always"}', values: 0+5x80 }
      - { series: 'kdedup_bypassed_records_total{topic="once"}', values: 0x65 500x14 }
    alert_rule_test:
      - eval_time: 70m
        alertname: KdedupBehindTheLog
        exp_alerts:
          - exp_labels: { topic: flooded, severity: warning }
            exp_annotations: { summary: "What others wrote to flooded in the last 1m 30s is not in its window." }
      - eval_time: 70m
        alertname: KdedupWritesBypassProxy
        exp_alerts:
          - exp_labels: { topic: always, severity: info }
            exp_annotations:
              summary: "Some producers of always write past the proxy, so their duplicates are not stopped."

  - name: the store, the audit file or a reload fails
    interval: 1m
    input_series:
      - { series: 'kdedup_store_healthy{instance="bad"}', values: 0x10 }
      - { series: 'kdedup_store_healthy{instance="good"}', values: 1x10 }
      - { series: 'kdedup_audit_lines_total{instance="bad",result="lost"}', values: 0x5 1x4 }
      - { series: 'kdedup_audit_lines_total{instance="good",result="written"}', values: 0+9x10 }
      - { series: 'kdedup_last_reload_successful{instance="bad"}', values: 0x10 }
      - { series: 'kdedup_last_reload_successful{instance="good"}', values: 0x2 1x7 }
    alert_rule_test:
      - eval_time: 10m
        alertname: KdedupStoreFailing
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations: { summary: The proxy cannot save its decisions. }
      - eval_time: 10m
        alertname: KdedupAuditLinesLost
        exp_alerts:
          - exp_labels: { instance: bad, result: lost, severity: warning }
            exp_annotations: { summary: The audit file is missing lines. }
      - eval_time: 10m
        alertname: KdedupReloadFailed
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "The last reload failed, so the old settings are in force." }
