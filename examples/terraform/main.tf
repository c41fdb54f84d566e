terraform {
  required_providers {
    sluice = {
      source = "sluice.local/sluice/sluice"
    }
  }
}

# The provider finds its context as the CLI does, unless `context` names a file.
provider "sluice" {}

variable "cluster" {
  type    = string
  default = "edge-7.example.com"
}

resource "sluice_pool" "apps" {
  name            = "apps"
  selector        = { role = "app" }
  max_unavailable = "50%"
  canaries        = 1
}

resource "sluice_kubeletconfig" "apps" {
  cluster        = var.cluster
  pools          = [sluice_pool.apps.name]
  pod_pids_limit = 8192
}

resource "sluice_mtu" "jumbo" {
  cluster = var.cluster
  machine = 9000
  timeout = "1h"

  # The change takes the pool's rules as they are when it starts.
  depends_on = [sluice_pool.apps]
}

data "sluice_nodes" "all" {
  cluster    = var.cluster
  depends_on = [sluice_mtu.jumbo]
}

output "machine_mtus" {
  value = { for node in data.sluice_nodes.all.nodes : node.name => node.machine_mtu }
}
