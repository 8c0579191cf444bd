//! Several GPUs, none, and those that are too old.

use crate::controls::{self, count, count_on};
use crate::embedder::{Embedder, current_context};
use crate::{common::*, harness::*, networks::*};
use steadygraph::{Device, ErrorKind, Model, Options, Trainer, cuda};

fn on(index: u32) -> Options {
    Options::default().device(Device::Cuda(index))
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn listing_opens_no_gpu_and_using_one_opens_no_other() {
    if !is_alone() {
        return;
    }
    assert_eq!((served(&model()), count("calls")), (0.0, 0), "the CPU needs no driver");
    assert_eq!(cuda::devices().unwrap().len(), 4);
    cuda::set_memory_policy(3, cuda::MemoryPolicy::Fixed(8 * MIB)).unwrap();
    assert_eq!((cuda::memory(3), count("contexts_opened")), (None, 0));

    let work = || {
        let before = current_context();
        let model = Model::new(&graph(), on(2)).unwrap();
        // A new thread has no context, and must not fall back on the first GPU's.
        std::thread::scope(|scope| scope.spawn(|| model.assign(&weights(2.0))).join().unwrap())
            .unwrap();
        let mut session = model.snapshot().unwrap().session().unwrap();
        assert_eq!([(); 3].map(|()| served_by(&mut session).0), [2.0; 3]);
        session.keep_outputs_on_device(true);
        step(&mut session, &[filled(1.0, &[1, WIDTH]).view()]).unwrap();
        assert_eq!((model.device(), current_context()), (Device::Cuda(2), before));
    };
    work();
    assert_eq!([0, 1, 2, 3].map(|device| count_on("contexts_opened", device)), [0, 0, 1, 0]);
    assert_eq!(count("contexts"), 0);
    Embedder::on(1).within(work);
    assert_eq!(count_on("allocations", 1), 0);
    assert_refused(Model::new(&graph(), on(4)), ErrorKind::Device, &["no cuda:4", "sees 4"]);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_tensor_on_another_gpu_is_refused() {
    if !is_alone() {
        return;
    }
    controls::require();
    let (own, other, x) = (Embedder::on(0), Embedder::on(1), filled(1.0, &[1, WIDTH]));
    let words = ["on cuda:1", "the model is on cuda:0"];
    for policy in POLICIES {
        let model = Model::new(&graph(), on_gpu().restore_policy(policy)).unwrap();
        let mut session = model.session().unwrap();
        session.run(&[own.upload(&x)]).unwrap();
        assert_refused(session.run(&[other.upload(&x)]), ErrorKind::InvalidInput, &words);
        let mut values = own.upload_all(&weights(1.0));
        values[7] = other.upload_all(&weights(1.0)).remove(7);
        assert_refused(model.assign(values), ErrorKind::InvalidInput, &words);
        assert_eq!(served_by(&mut session).0, 0.0);
    }
    let mut trainer = Trainer::new(&autoencoder(&[WIDTH, WIDTH]), on_gpu()).unwrap();
    assert_refused(trainer.run("train", &[other.upload(&x)]), ErrorKind::InvalidInput, &words);
    trainer.run("train", &[own.upload(&x)]).unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn the_commands_explain_no_gpu_an_old_driver_and_an_old_gpu() {
    controls::require();
    let bench = format!("bench {POLICY} --input {POLICY_INPUT} --seconds 0 --device cuda");
    for (setting, value, gpus, listed, refused) in [
        ("DEVICES", "0", 0, "no GPU: the driver sees none", "the driver sees 0 GPU"),
        ("DRIVER_VERSION", "11080", 0, "no GPU: the NVIDIA driver is for CUDA 11.8", "CUDA 12"),
        ("COMPUTE_CAPABILITY", "52", 4, "compute capability 5.2", "5.2, and the kernels need 6.1"),
    ] {
        let setting = format!("STANDIN_{setting}");
        let text = printed(command("devices").env(&setting, value), 0);
        assert!(text.contains(listed), "{text}");
        let listing = json(command("devices").env(&setting, value));
        assert_eq!(listing["gpus"].as_array().unwrap().len(), gpus);
        assert_eq!(listing["why_no_gpu"].is_null(), gpus > 0);
        assert_fails(command(&bench).env(&setting, value), refused);
    }
    let oldest = [("STANDIN_DRIVER_VERSION", "12000"), ("STANDIN_COMPUTE_CAPABILITY", "61")];
    assert_eq!(json(command(&bench).envs(oldest))["device"], "cuda:0");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn each_worker_gets_its_gpu_and_the_limit() {
    controls::require();
    for (options, words) in [
        ("--worker-devices cpu,cuda:4", "there is no cuda:4"),
        ("--worker-devices cuda:2 --memory-limit 1m", "requested of cuda:2"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let line = format!("train cartpole --steps 1 {options} --dir");
        assert_fails(command(&line).arg(folder.path()), words);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_toolkits_stubs_are_never_loaded() {
    // Like the toolkit's, they have no version in their files' names. These end whoever loads them.
    let (stubs, paths) = (tempfile::tempdir().unwrap(), std::env::var("LD_LIBRARY_PATH").unwrap());
    let source = stubs.path().join("stub.cpp");
    std::fs::write(&source, "#include <cstdlib>\nint loaded = (std::abort(), 1);").unwrap();
    for name in ["libcuda.so", "libcublas.so"] {
        let mut compiler = std::process::Command::new("g++");
        printed(
            compiler.args(["-shared", "-fPIC", "-o"]).arg(stubs.path().join(name)).arg(&source),
            0,
        );
    }
    if is_alone_with(&[("LD_LIBRARY_PATH", format!("{}:{paths}", stubs.path().display()).as_ref())])
    {
        gpu_model(&mlp(&[512, 512])).session().unwrap().reserve(&[("batch", 256)]).unwrap();
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcublas.so.13"));
    }
}
