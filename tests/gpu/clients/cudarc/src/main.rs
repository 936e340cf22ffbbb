//! `cudarc-client RANK SIZE FILE`: one rank on GPU 0, which panics on a wrong result. Rank 0
//! leaves the unique id in FILE. Nothing here knows of allfold.

use std::{env, fs, path::Path, thread, time::Duration};

use cudarc::{
    driver::{CudaContext, CudaSlice},
    nccl::{Comm, Id, ReduceOp},
};

const PART: usize = 5000;

fn main() {
    let [_, rank, size, file] = env::args().collect::<Vec<_>>().try_into().expect("RANK SIZE FILE");
    let (rank, size): (usize, usize) = (rank.parse().unwrap(), size.parse().unwrap());
    let stream = CudaContext::new(0).unwrap().default_stream();
    let comm = Comm::from_rank(stream.clone(), rank, size, id(rank, file.as_ref())).unwrap();

    let (length, root) = (size * PART, size - 1);
    let values = |rank: usize| Vec::from_iter((0..length).map(|i| ((i + 7 * rank) % 1009) as f32));
    let each = Vec::from_iter((0..size).map(values));
    let sums = Vec::from_iter((0..length).map(|i| each.iter().map(|it| it[i]).sum::<f32>()));
    let mine = stream.clone_htod(&each[rank]).unwrap();
    let check = |name: &str, expected: &[f32], call: &dyn Fn(&mut CudaSlice<f32>)| {
        let mut out = stream.alloc_zeros(expected.len()).unwrap();
        call(&mut out);
        let result = stream.clone_dtoh(&out).unwrap();
        stream.synchronize().unwrap();
        assert!(result == expected, "{name} is wrong");
        println!("{name} is right");
    };

    check("all_reduce", &sums, &|out| {
        comm.all_reduce(&mine, out, &ReduceOp::Sum).unwrap();
    });
    let untouched = vec![0.0; length];
    check("reduce", if rank == root { &sums } else { &untouched }, &|out| {
        comm.reduce(&mine, (rank == root).then_some(out), &ReduceOp::Sum, root as i32).unwrap();
    });
    check("reduce_scatter", &sums[rank * PART..][..PART], &|out| {
        comm.reduce_scatter(&mine, out, &ReduceOp::Sum).unwrap();
    });
    check("broadcast", &each[root], &|out| {
        comm.broadcast((rank == root).then_some(&mine), out, root as i32).unwrap();
    });
    check("all_gather", &each.concat(), &|out| {
        comm.all_gather(&mine, out).unwrap();
    });
    let left = (rank + size - 1) % size;
    check("send and recv", &each[left], &|out| {
        let mut group = comm.group();
        group.send(mine.as_view(), ((rank + 1) % size) as i32).unwrap();
        group.recv(out.as_view_mut(), left as i32).unwrap();
    });
}

fn id(rank: usize, file: &Path) -> Id {
    if rank == 0 {
        let draft = file.with_extension("draft");
        fs::write(&draft, Id::new().unwrap().internal().map(|byte| byte.to_ne_bytes()[0])).unwrap();
        fs::rename(draft, file).unwrap();
    }
    while !file.exists() {
        thread::sleep(Duration::from_millis(10));
    }
    let bytes: [u8; 128] = fs::read(file).unwrap().try_into().unwrap();
    Id::uninit(bytes.map(|byte| std::ffi::c_char::from_ne_bytes([byte])))
}
