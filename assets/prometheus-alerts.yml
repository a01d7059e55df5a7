# Alert rules for Prometheus: name this file under `rule_files`. The scrape job must be called "weirlog".
groups:
  - name: weirlog
    rules:
      - alert: WeirlogDown
        expr: up{job="weirlog"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: "See `journalctl -u weirlog`."
      - alert: WeirlogShardHung
        expr: weirlog_shard_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} does not answer"
          description: "Its partitions and connections are not served. Restart the broker."
      - alert: WeirlogDiskFailed
        expr: weirlog_disk_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.disk }} on {{ $labels.instance }} has failed"
          description: "It takes no writes until a restart. `weirlog status` shows the error."
      - alert: WeirlogDiskDown
        expr: weirlog_disk_state{state=~"missing|stalled"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.disk }} on {{ $labels.instance }} is {{ $labels.state }}"
          description: "`weirlog disk list` says why. Bring it back, or replace or forget it."
      - alert: WeirlogPartitionsOffline
        expr: weirlog_partitions_offline > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partition(s) on {{ $labels.instance }} are offline"
          description: "Their only complete copy is on a disk that is down. `weirlog doctor` says what to do."
      - alert: WeirlogUnderReplicated
        expr: weirlog_partitions_under_replicated > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partition(s) on {{ $labels.instance }} are short of copies in sync"
          description: "See to any disk that is down. If copies are catching up, raise storage.move_rate."
      - alert: WeirlogMended
        expr: increase(weirlog_mended_bytes_total[1d]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} mended damage from another copy in the last day"
          description: "Nothing was lost. The log names the disk, which may be wearing out."
      - alert: WeirlogDiskFull
        expr: weirlog_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.disk }} on {{ $labels.instance }} is full"
          description: "Producers are refused until there is room. Lower a topic's retention, or set its weirlog.disk.full to drop_oldest."
      - alert: WeirlogDamage
        expr: time() - weirlog_last_event_timestamp_seconds{kind="damage"} < 86400
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found damaged data in the last day"
          description: "The log names the file. Check the disk."
      - alert: WeirlogConfigNotInEffect
        expr: weirlog_config_in_effect == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The config file of {{ $labels.instance }} is not in effect"
          description: "The last that applied is in use. `weirlog reload` says why."
      - alert: WeirlogDiskLow
        expr: weirlog_disk_free_bytes / weirlog_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.disk }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} free"
          description: "Lower a topic's retention, delete topics or add space."
      - alert: WeirlogDiskFilling
        expr: predict_linear(weirlog_disk_room_bytes[1h], 86400) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.disk }} on {{ $labels.instance }} will be full within a day"
          description: "That is at the rate of the last hour. Lower a topic's retention, set its weirlog.disk.full to drop_oldest, or add space."
      - alert: WeirlogDropping
        expr: increase(weirlog_dropped_bytes_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} dropped {{ $value | humanize1024 }}B of its oldest records in the last hour"
          description: "The disk is full, so topics with weirlog.disk.full=drop_oldest keep less than their retention."
      - alert: WeirlogMessagesLost
        expr: increase(weirlog_door_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} loses {{ $labels.protocol }} messages"
          description: "They could be neither stored nor refused. `weirlog status` shows why."
      - alert: WeirlogCompactionFailing
        expr: weirlog_cleaner_failing_partitions > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Compaction fails in {{ $value }} partition(s) on {{ $labels.instance }}"
          description: "They grow until it works again. `weirlog doctor` names the cause."
      - alert: WeirlogSlowSyncs
        expr: histogram_quantile(0.99, rate(weirlog_sync_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take up to {{ $value | humanizeDuration }}"
          description: "Every acknowledgement waits for one. `weirlog doctor` says whether the disk is saturated."
      - alert: WeirlogRequestErrors
        expr: rate(weirlog_request_errors_total{api=~"Produce|Fetch|OffsetCommit"}[5m]) / rate(weirlog_requests_total[5m]) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.api }} requests on {{ $labels.instance }} fail"
          description: "The clients view of `weirlog top` shows who is refused and why."
      - alert: WeirlogConnectionsNearLimit
        expr: weirlog_connections / weirlog_connections_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its connections in use"
          description: "Raise limits.connections, or find the client that leaks them in `weirlog top`."
      - alert: WeirlogCertificateExpiring
        expr: 0 <= weirlog_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A certificate in {{ $labels.file }} on {{ $labels.instance }} expires in {{ $value | humanizeDuration }}"
          description: "Write the renewed certificate and its key over the old files. No restart is needed."
      - alert: WeirlogCertificateExpired
        expr: weirlog_certificate_expiry_timestamp_seconds < time()
        labels: {severity: critical}
        annotations:
          summary: "A certificate in {{ $labels.file }} on {{ $labels.instance }} has expired"
          description: "New connections that depend on it fail. Write a renewed one over the old files."
      - alert: WeirlogLoginsFailing
        expr: increase(weirlog_failed_logins_total[5m]) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Logins keep failing on {{ $labels.instance }}"
          description: "The clients view of `weirlog top` shows their addresses and the causes."
      - alert: WeirlogMapsNearLimit
        expr: weirlog_maps / weirlog_maps_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of vm.max_map_count"
          description: "Lower limits.index_maps, or raise vm.max_map_count."
      - alert: WeirlogGroupLagging
        expr: weirlog_group_lag_seconds > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} on {{ $labels.instance }} is {{ $value | humanizeDuration }} behind"
          description: "The groups view of `weirlog top` shows whether a member or the broker is the cause."
      - alert: WeirlogGroupStuck
        expr: weirlog_group_stuck_partitions > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} on {{ $labels.instance }} is stuck on {{ $value }} partition(s)"
          description: "`weirlog top` opens the record that it is stuck on."
      - alert: WeirlogTransactionOpen
        expr: weirlog_transaction_oldest_seconds > 300 and weirlog_groups_held_back > 0
        labels: {severity: warning}
        annotations:
          summary: "A transaction on {{ $labels.instance }} has been open for {{ $value | humanizeDuration }}, and groups wait"
          description: "`weirlog status` names it and the groups that it holds back."
      - alert: WeirlogUnreadExpiring
        expr: weirlog_group_expiring_partitions > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} on {{ $labels.instance }} will lose unread records in {{ $value }} partition(s)"
          description: "Start or speed up its consumers, or raise the topic's retention. `weirlog group describe` shows the time left."
      - alert: WeirlogUnreadDeleted
        expr: weirlog_group_deleted_unread_records > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} record(s) on {{ $labels.instance }} were deleted before group {{ $labels.group }} read them"
          description: "Raise the topic's retention, or delete the group if it is no longer wanted."
      - alert: WeirlogUplinkBehind
        expr: weirlog_uplink_backlog_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "Uplink {{ $labels.uplink }} on {{ $labels.instance }} is {{ $value | humanizeDuration }} behind"
          description: "`weirlog uplink status` shows its last error. Retention keeps the backlog, so the disk fills."
      - alert: WeirlogUplinkHeld
        expr: weirlog_uplink_held_partitions > 0 and weirlog_uplink_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Uplink {{ $labels.uplink }} on {{ $labels.instance }} cannot forward {{ $value }} partition(s)"
          description: "`weirlog uplink status` shows what the other cluster refuses."
      - alert: WeirlogUplinkLost
        expr: increase(weirlog_uplink_lost_records_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Records on {{ $labels.instance }} will never go through uplink {{ $labels.uplink }}"
          description: "They were dropped from a full disk, deleted with their topic or skipped. The events name the topic."
      - alert: WeirlogGroupFlapping
        expr: weirlog_group_recent_rebalances > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} on {{ $labels.instance }} keeps rebalancing"
          description: "`weirlog doctor` names the cause and the client setting to change."
