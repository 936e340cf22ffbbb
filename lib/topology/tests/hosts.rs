//! The choices on sysfs trees that are laid out as those of three kinds of host.

use std::fs;
use std::os::unix::fs::symlink;

use allfold_topology::{Candidate, Client, Distance, Place, adapters, assign, gpus};
use tempfile::TempDir;

struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("bus/pci/devices")).unwrap();
        Self(root)
    }

    fn write(&self, file: &str, content: &str) {
        let file = self.0.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{content}\n")).unwrap();
    }

    fn device(&self, path: &str, numa_node: i32, [vendor, class]: [&str; 2]) {
        for (name, content) in
            [("numa_node", &*numa_node.to_string()), ("vendor", vendor), ("class", class)]
        {
            self.write(&format!("devices/{path}/{name}"), content);
        }
        let link = self.0.path().join("bus/pci/devices").join(path.rsplit('/').next().unwrap());
        symlink(format!("../../../devices/{path}"), link).unwrap();
    }

    fn gpu(&self, path: &str, numa_node: i32) {
        self.device(path, numa_node, ["0x10de", "0x030200"]);
    }

    fn adapter(&self, name: &str, gigabits: u32, path: &str, numa_node: i32) {
        self.device(path, numa_node, ["0x15b3", "0x020700"]);
        self.write(&format!("class/infiniband/{name}/ports/1/rate"), &format!("{gigabits} Gb/sec"));
        let link = self.0.path().join(format!("class/infiniband/{name}/device"));
        symlink(format!("../../../devices/{path}"), link).unwrap();
    }

    /// For each GPU, its adapters, then its spare and its distance from the first.
    fn choices(&self, is_up: impl Fn(&str) -> bool) -> Vec<String> {
        let (mut adapters, gpus) = (adapters(self.0.path()), gpus(self.0.path()));
        adapters.retain(|adapter| is_up(&adapter.device));
        let candidates: Vec<_> = (adapters.iter())
            .map(|it| Candidate { place: it.place.as_ref(), megabits: it.megabits })
            .collect();
        let choice = |gpu: &Place| {
            let assignment = assign(&candidates, Client::Gpu(gpu, &gpus));
            let near: Vec<_> = assignment.near.iter().map(|&it| &*adapters[it].device).collect();
            let spare = assignment.spare.map_or("none", |it| &adapters[it].device);
            let distance = gpu.distance(candidates[assignment.near[0]].place.unwrap());
            format!("{} {spare} {distance}", near.join("+"))
        };
        gpus.iter().map(choice).collect()
    }

    fn distances_from_the_first_gpu(&self) -> Vec<Distance> {
        let gpus = gpus(self.0.path());
        gpus[1..].iter().map(|other| gpus[0].distance(other)).collect()
    }
}

/// Two GPUs and two adapters hang below each of four switches, the GPUs by a further one. Storage
/// has an adapter of the same speed on each socket, and management a slow one beside a GPU.
fn server() -> Tree {
    let tree = Tree::new();
    for switch in 0..4 {
        let (bus, node) = (0x10 + 0x30 * switch, switch / 2);
        let top = format!("pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{:02x}:00.0", bus + 1);
        let below = |port: i32| {
            format!("{top}/0000:{:02x}:{port:02x}.0/0000:{:02x}:00.0", bus + 2, bus + 3 + 4 * port)
        };
        for side in 0..2 {
            let second = bus + 4 + 4 * side;
            tree.gpu(
                &format!("{}/0000:{second:02x}:00.0/0000:{:02x}:00.0", below(side), second + 1),
                node,
            );
            tree.adapter(&format!("ib{}", 2 * switch + side), 400, &below(2 + side), node);
        }
        if switch == 0 {
            tree.adapter("mgmt", 25, &format!("{}/0000:14:01.0/0000:16:00.0", below(0)), 0);
            // A switch of NVLink is NVIDIA's too.
            tree.device(&below(5), 0, ["0x10de", "0x068000"]);
        }
    }
    tree.adapter("storage0", 400, "pci0000:00/0000:00:01.0/0000:01:00.0", 0);
    tree.adapter("storage1", 400, "pci0000:e0/0000:e0:01.0/0000:e1:00.0", 1);
    tree
}

#[test]
fn each_of_eight_gpus_takes_its_own_adapter_and_none_takes_that_of_storage() {
    let expected = (0..8).map(|gpu| format!("ib{gpu} ib{} PXB", gpu ^ 1));
    assert_eq!(server().choices(|_| true), Vec::from_iter(expected));
    use Distance::{Phb, Pxb, Sys};
    assert_eq!(server().distances_from_the_first_gpu(), [Pxb, Phb, Phb, Sys, Sys, Sys, Sys]);
}

#[test]
fn a_gpu_whose_adapter_is_down_shares_its_neighbours_and_the_others_keep_theirs() {
    let choices = server().choices(|name| name != "ib2");
    let near: Vec<_> = choices.iter().map(|choice| &choice[..3]).collect();
    assert_eq!(near, ["ib0", "ib1", "ib3", "ib3", "ib4", "ib5", "ib6", "ib7"]);
}

#[test]
fn a_box_of_two_sockets_keeps_each_gpu_on_its_own_socket() {
    let tree = Tree::new();
    // Two GPUs share a switch, and two have root ports of their own.
    let switch = "pci0000:17/0000:17:00.0/0000:18:00.0";
    tree.gpu(&format!("{switch}/0000:19:08.0/0000:1a:00.0"), 0);
    tree.gpu(&format!("{switch}/0000:19:10.0/0000:1b:00.0"), 0);
    tree.gpu("pci0000:3a/0000:3a:00.0/0000:3b:00.0", 0);
    tree.gpu("pci0000:ae/0000:ae:00.0/0000:af:00.0", 1);
    tree.adapter("mlx5_0", 100, "pci0000:5d/0000:5d:00.0/0000:5e:00.0", 0);
    tree.adapter("mlx5_1", 100, "pci0000:d7/0000:d7:00.0/0000:d8:00.0", 1);
    tree.adapter("mlx5_2", 100, "pci0000:d7/0000:d7:00.0/0000:d8:00.1", 1);
    let first = "mlx5_0 mlx5_1 PHB";
    assert_eq!(tree.choices(|_| true), [first, first, first, "mlx5_1+mlx5_2 mlx5_0 PHB"]);
    assert_eq!(tree.distances_from_the_first_gpu(), [Distance::Pix, Distance::Phb, Distance::Sys]);
    let place = Place::of_address(tree.0.path(), "0000:AF:00.0").unwrap();
    assert_eq!((place.address(), place.numa_node), ("0000:af:00.0", Some(1)));
    assert_eq!(Place::of_address(tree.0.path(), "../../../devices"), None);
}

#[test]
fn a_virtual_machine_with_a_flat_tree_deals_its_adapters_out() {
    let tree = Tree::new();
    let path = |domain: u32| {
        format!("LNXSYSTM:00/VMBUS:01/{domain}/pci{domain:04x}:00/{domain:04x}:00:00.0")
    };
    for index in 0..4 {
        tree.gpu(&path(1 + index), -1);
    }
    for index in 0..8 {
        tree.adapter(&format!("ib{index}"), 200, &path(0x101 + index), -1);
    }
    tree.adapter("frontend", 100, &path(0xabc), -1);
    let expected =
        (0..4).map(|gpu| format!("ib{}+ib{} ib{} PHB", 2 * gpu, 2 * gpu + 1, (2 * gpu + 2) % 8));
    assert_eq!(tree.choices(|_| true), Vec::from_iter(expected));
}

#[test]
fn ranks_without_a_gpu_divide_the_fastest_adapters() {
    let candidates =
        [200, 100, 200].map(|gigabits| Candidate { place: None, megabits: gigabits * 1000 });
    let near = |turn, ranks| assign(&candidates, Client::Rank(turn, ranks)).near;
    assert_eq!([near(0, 1), near(0, 2), near(1, 2)], [vec![0, 2], vec![0], vec![2]]);
    assert_eq!([0, 1, 2, 3].map(|turn| near(turn, 4)), [[0], [0], [2], [2]]);
    assert_eq!(assign(&[], Client::Rank(0, 1)), Default::default());
}
