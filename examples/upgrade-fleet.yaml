# 3,500 single-node clusters, in seven waves of 500: sluice apply -f upgrade-fleet.yaml --wait
version: 1

pools:
  # Five nodes try the release before any other does.
  - {name: wave-1, selector: {wave: "1"}, max_unavailable: 500, max_failures: 2%, canaries: 5}
  - {name: wave-2, selector: {wave: "2"}, max_unavailable: 500, max_failures: 2%}
  - {name: wave-3, selector: {wave: "3"}, max_unavailable: 500, max_failures: 2%}
  - {name: wave-4, selector: {wave: "4"}, max_unavailable: 500, max_failures: 2%}
  - {name: wave-5, selector: {wave: "5"}, max_unavailable: 500, max_failures: 2%}
  - {name: wave-6, selector: {wave: "6"}, max_unavailable: 500, max_failures: 2%}
  - {name: wave-7, selector: {wave: "7"}, max_unavailable: 500, max_failures: 2%}

rollouts:
  - name: prep
    pools: &waves [wave-1, wave-2, wave-3, wave-4, wave-5, wave-6, wave-7]
    # One slow download does not hold up the later waves.
    stagger: 30m
    upgrade:
      stage: prep
      image: registry.example.com/seed:4.19.3
      version: 4.19.3
      concurrency: 500

  # A wave starts when the one before it has finished, or 15 minutes after that one started.
  - name: start
    after: prep
    pools: *waves
    stagger: 15m
    step_deadline: 30m
    upgrade:
      stage: start
      timeout: 20m
