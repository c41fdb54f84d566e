//! These tests run the MTU clamp against routing tables of every shape.

use sluice_test_kit::cluster::{Cluster, route_mtu};
use sluice_test_kit::lab::{LARGE, SMALL, exec, within};
use sluice_test_kit::prelude::*;
use socket2::{Domain, Protocol, Socket, Type};

pub fn all() -> Vec<Test> {
    tests![&["ip"];
        the_clamp_covers_every_kind_of_route_and_changes_no_routing_decision,
        policy_routes_are_clamped_and_keep_their_order,
        the_clamp_follows_route_changes_and_mends_itself,
        a_route_with_a_larger_mtu_of_its_own_stops_a_decrease,
        a_learned_path_mtu_neither_lifts_the_clamp_nor_outlasts_it,
    ]
}

const ODD_ROUTES: [&str; 16] = [
    "link add eth1 up type veth peer eth2",
    "addr add fe80::7443/64 dev eth0 nodad",
    "addr add 203.0.113.1/24 dev eth1",
    "route add 198.51.100.0/28 nexthop via 192.0.2.100 weight 2 nexthop via 192.0.2.101",
    "route add 2001:db8:1::/64 nexthop via 2001:db8::100 weight 2 nexthop via 2001:db8::101",
    "route add 198.51.100.16/28 via 198.51.100.250 dev eth0 onlink",
    "route add 198.51.100.32/28 via 192.0.2.100 mtu 1300 initcwnd 20 src 192.0.2.1",
    "route add 198.51.100.48/28 via inet6 2001:db8::100",
    "route add 2001:db8:2::/64 via fe80::1 dev eth0 proto ra expires 600 pref high",
    "nexthop add id 7 via 192.0.2.102 dev eth0",
    "route add 198.51.100.64/28 nhid 7",
    "route add default via 192.0.2.103 metric 500",
    "route add blackhole 198.51.100.80/28",
    "route add unreachable 2001:db8:3::/64",
    "route add 198.51.100.96/28 via 192.0.2.104 table 9",
    "rule add to 198.51.100.96/28 lookup 9",
];

fn the_clamp_covers_every_kind_of_route_and_changes_no_routing_decision() {
    let cluster = Cluster::start(3, LARGE);
    let host = cluster.host(0);
    ODD_ROUTES.iter().for_each(|line| drop(exec(host, &format!("ip {line}"))));
    let clamped = [
        "198.51.100.1",
        "2001:db8:1::1",
        "198.51.100.17",
        "198.51.100.49",
        "2001:db8:2::1",
        "198.51.100.65",
        "198.51.100.97",
        "198.51.100.200",
    ];
    let decisions = || {
        let all = clamped.iter().chain(&["198.51.100.33", "203.0.113.9", "fe80::9 oif eth0"]);
        let hop = |route: String| {
            route.split_whitespace().take_while(|word| *word != "dev").collect::<Vec<_>>().join(" ")
        };
        all.map(|to| hop(exec(host, &format!("ip route get {to}")))).collect::<Vec<_>>()
    };
    let (before, main_table) = (decisions(), exec(host, "ip route"));

    cluster.run_up_to(SMALL, "resize");
    assert_eq!(decisions(), before);
    assert_eq!(exec(host, "ip route"), main_table);
    for to in clamped {
        assert_eq!(route_mtu(host, to), Some(1500), "{to}");
    }
    assert_eq!(route_mtu(host, "198.51.100.33"), Some(1300));
    assert_eq!(route_mtu(host, "203.0.113.9"), None, "another link's routes keep their size");
    assert_eq!(route_mtu(host, "192.0.2.2 ipproto udp dport 4789"), None, "the tunnel is exempt");
    assert_eq!(route_mtu(host, "198.18.2.2 from 198.18.1.2 iif cni0"), None, "forwarding is not clamped");
    assert!(exec(host, "ip route show table 7443").contains("blackhole 198.51.100.80/28"));
    cluster.resume_all();
    cluster.ends("succeeded", SMALL);
    assert_eq!(exec(host, "ip route"), main_table);
}

const POLICY_ROUTES: [&str; 17] = [
    "link add eth1 up type veth peer eth2",
    "addr add 203.0.113.1/24 dev eth1",
    "route add default via 192.0.2.107 table 7",
    "route add throw 198.51.100.64/28 table 7",
    "route add default via 2001:db8::107 table 7",
    "route add default via 203.0.113.8 table 8",
    "route add default via 192.0.2.109 table 1009",
    "route add default via 192.0.2.110 table 10",
    "rule add priority 30 fwmark 0x1745ec lookup 7",
    "-6 rule add priority 30 fwmark 0x1745ec lookup 7",
    "rule add priority 5999 fwmark 0x3f0 lookup main",
    "rule add priority 6000 to 198.51.100.0/30 lookup 8",
    "rule add priority 6000 to 198.51.100.0/28 ipproto tcp lookup 1009",
    "rule add priority 6000 to 198.51.100.0/28 lookup 1009",
    "rule add priority 7000 iif cni0 to 198.51.100.32/28 lookup 10",
    "route add 198.51.100.48/28 via 192.0.2.111 table 11",
    "rule add priority 8000 not fwmark 0x1 lookup 11",
];

fn policy_routes_are_clamped_and_keep_their_order() {
    let cluster = Cluster::start(3, LARGE);
    let host = cluster.host(0);
    POLICY_ROUTES.iter().for_each(|line| drop(exec(host, &format!("ip {line}"))));
    let rules = || exec(host, "ip rule") + &exec(host, "ip -6 rule");
    let before = rules();
    let warning = "lab/n1 sends through routing table 11, which is not clamped";
    cluster.exits(0, &format!("{} --dry-run", SMALL.command()), &[warning]);

    cluster.run_up_to(SMALL, "resize");
    for (packet, gateway, mtu) in [
        ("198.51.100.99 mark 0x1745ec", "192.0.2.107", Some(1500)),
        ("2001:db8:9::1 mark 0x1745ec", "2001:db8::107", Some(1500)),
        ("198.51.100.99 mark 0x1745ec ipproto udp dport 4789", "192.0.2.107", None),
        ("198.51.100.99 mark 0x1745ec from 198.18.1.2 iif cni0", "192.0.2.107", None),
        ("198.51.100.65 mark 0x1745ec", "192.0.2.254", Some(1500)),
        ("198.51.100.9 mark 0x3f0", "192.0.2.254", Some(1500)),
        ("198.51.100.1", "203.0.113.8", None),
        ("198.51.100.9", "192.0.2.109", Some(1500)),
        ("198.51.100.33", "192.0.2.254", Some(1500)),
        ("198.51.100.49", "192.0.2.111", None),
    ] {
        assert_says(&exec(host, &format!("ip route get {packet}")), &format!("via {gateway} "));
        assert_eq!(route_mtu(host, packet), mtu, "{packet}");
    }

    let late = "priority 6000 to 198.51.100.32/28 lookup 10";
    exec(host, &format!("ip rule add {late}"));
    until("the new rule is clamped", || exec(host, "ip route get 198.51.100.33").contains("table 744300010"));
    exec(host, &format!("ip rule del {late}"));
    until("its copy has gone", || !exec(host, "ip route show table all").contains("744300010"));
    cluster.resume_all();
    cluster.ends("succeeded", SMALL);
    assert_eq!(rules(), before);
}

fn the_clamp_follows_route_changes_and_mends_itself() {
    let cluster = Cluster::start(3, LARGE);
    cluster.run_up_to(SMALL, "resize");
    let (host, pod) = (cluster.host(0), &cluster.nodes[0].pods[0].host.namespace);
    for (namespace, to, gateways, mtu) in [
        (host, "198.51.100.9", ["192.0.2.7", "192.0.2.8", "192.0.2.254"], 1500),
        (host, "2001:db8:1::9", ["2001:db8::7", "2001:db8::8", "2001:db8::fe"], 1500),
        (pod, "198.51.100.9", ["198.18.1.7", "198.18.1.8", "198.18.1.1"], 1450),
    ] {
        let [first, second, default] = gateways;
        for (change, gateway) in [
            (format!("add {to} via {first}"), first),
            (format!("replace {to} via {second}"), second),
            (format!("del {to}"), default),
        ] {
            exec(namespace, &format!("ip route {change}"));
            until(&change, || {
                exec(namespace, &format!("ip route get {to}")).contains(&format!("via {gateway} "))
            });
            assert_eq!(route_mtu(namespace, to), Some(mtu));
        }
    }
    for damage in
        ["ip route flush table 7443", "ip rule del lookup 7443", "ip rule del ipproto udp dport 4789"]
    {
        exec(host, damage);
        until("the clamp is back", || {
            route_mtu(host, "192.0.2.2") == Some(1500)
                && route_mtu(host, "192.0.2.2 ipproto udp dport 4789").is_none()
        });
    }
    cluster.resume_all();
    cluster.ends("succeeded", SMALL);
}

fn a_route_with_a_larger_mtu_of_its_own_stops_a_decrease() {
    let cluster = Cluster::start(3, LARGE);
    exec(cluster.host(1), "ip route add 198.51.100.0/24 via 192.0.2.254 mtu 8000");
    cluster.exits(1, &format!("{} --wait", SMALL.command()), &["n2", "198.51.100.0/24", "8000"]);
    cluster.ends("rolled_back", LARGE);
}

/// Sends the ICMP error that a router would if a packet from `victim` to `towards` had been too large for `mtu`.
fn send_too_big(from: &std::fs::File, victim: [u8; 4], towards: [u8; 4], mtu: u16) {
    let quoted =
        [&[0x45, 0, 0x23, 0x28, 0, 0, 0x40, 0, 64, 1, 0, 0][..], &victim, &towards, &[0; 8]].concat();
    let mut packet = [&[3, 4, 0, 0, 0, 0][..], &mtu.to_be_bytes(), &quoted].concat();
    let sum = internet_checksum::checksum(&packet);
    packet[2..4].copy_from_slice(&sum);
    within(from, || {
        let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4)).unwrap();
        socket.send_to(&packet, &std::net::SocketAddr::from((victim, 0)).into()).unwrap();
    });
}

fn a_learned_path_mtu_neither_lifts_the_clamp_nor_outlasts_it() {
    let cluster = Cluster::start(3, SMALL);
    let (host, pod) = (cluster.host(0), &cluster.nodes[0].pods[0].host.namespace);
    let learn = |mtus: [u16; 2]| {
        send_too_big(&cluster.hub, [192, 0, 2, 1], [192, 0, 2, 3], mtus[0]);
        send_too_big(host, [198, 18, 1, 2], [198, 18, 3, 2], mtus[1]);
        until("both have learned", || {
            exec(host, "ip route get 192.0.2.3").contains("expires")
                && exec(pod, "ip route get 198.18.3.2").contains("expires")
        });
    };
    let sizes = || [route_mtu(host, "192.0.2.3"), route_mtu(pod, "198.18.3.2")];
    learn([1400, 1300]);
    cluster.run_up_to(LARGE, "resize");
    learn([1500, 1450]);
    cluster.enter("resize");
    assert_eq!(sizes(), [Some(1500), Some(1450)]);
    cluster.resume_all();
    cluster.ends("succeeded", LARGE);
    assert_eq!(sizes(), [None, None]);
}
