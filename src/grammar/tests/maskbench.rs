//! Checks the schemas of JSONSchemaBench against their valid and invalid instances.

use std::path::PathBuf;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use super::random_schemas::validator;
use super::recognizer::{Recognizer, opened};
use crate::grammar::JsonSpacing;

#[test]
#[ignore = "needs the folder `maskbench/data` of JSONSchemaBench in VERIROW_MASKBENCH"]
fn real_schemas_allow_exactly_their_valid_instances() {
    let folder = std::env::var("VERIROW_MASKBENCH").unwrap();
    let count = std::env::var("VERIROW_MASKBENCH_SCHEMAS").map_or(300, |count| count.parse().unwrap());
    let mut paths: Vec<PathBuf> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    paths.sort();
    paths.shuffle(&mut rng);
    let mut refused = 0;
    let mut instances = [0, 0];
    let mut replies = 0;
    let mut faults = 0;
    for path in &paths[..count] {
        let name = path.file_name().unwrap().display();
        let Ok(case) = serde_json::from_slice::<Value>(&std::fs::read(path).unwrap()) else { continue };
        let grammars = [case["schema"].clone(), opened(&case["schema"])]
            .map(|schema| Recognizer::of_schema(&schema, JsonSpacing::Bounded));
        let [Ok(closed), open] = &grammars else {
            println!("{name} is refused: {}", grammars[0].as_ref().err().unwrap());
            refused += 1;
            continue;
        };
        if let Err(cause) = open {
            println!("{name} is refused with open objects: {cause}");
        }
        for (index, test) in case["tests"].as_array().into_iter().flatten().enumerate() {
            let is_valid = test["valid"] == true;
            instances[usize::from(is_valid)] += 1;
            // An object that names its properties may stay closed, so a valid instance gets a second chance.
            let can_write =
                closed.can_write(&test["data"]) || open.as_ref().is_ok_and(|open| open.can_write(&test["data"]));
            if can_write != is_valid {
                println!(
                    "{name}: instance {index} is {}",
                    if is_valid { "valid but forbidden" } else { "invalid but allowed" }
                );
                faults += 1;
            }
        }
        let Some(is_valid) = validator(&case["schema"]) else { continue };
        match closed.sample(&mut rng, "[]{}\",a1", 1000) {
            Ok(None) => {}
            Ok(Some(reply)) if serde_json::from_str(&reply).is_ok_and(|value| is_valid(&value)) => replies += 1,
            wrong => {
                println!("{name}: a random reply gave {wrong:?}");
                faults += 1;
            }
        }
    }
    println!(
        "{refused} of {count} refused; {instances:?} invalid and valid instances; {replies} random replies; {faults} faults"
    );
    assert!(refused * 20 <= count && faults == 0);
}
