//! What is shipped beside the program: the chart, the image and the dashboard. And a balancer in front of it.

mod balancer;
mod chart;
mod dashboard;
mod image;
