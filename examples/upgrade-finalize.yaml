# Deletes the way back, on the nodes that upgrade-fleet.yaml has upgraded. Apply it when the release has proved itself.
version: 1

rollouts:
  - name: finalize
    after: start
    pools: [wave-1, wave-2, wave-3, wave-4, wave-5, wave-6, wave-7]
    upgrade:
      stage: finalize
